// The record stage of XLA's FFI, as CUDA plugin 0.11.2 lays it out.
//
// With it, XLA updates a kernel node in place when buffer addresses change, instead of capturing
// the launch again. The interface still changes between plugin releases, and the headers that have
// it are too new for the host plugin and for Python 3.11, so the few fields used are declared here.
#pragma once

#include <cstddef>
#include <cstdint>

#include "xla/ffi/api/c_api.h"

namespace torch_xla_triton::record {

constexpr int kStage = 4;
constexpr int64_t kExtensionType = 128;
constexpr int kCubinFormat = 1;
constexpr int kUpdateAction = 1;
constexpr int kPassByValue = 1;

struct Dimensions {
  int32_t grid[3];
  int32_t block[3];
  int32_t cluster[3];
};

struct Argument {
  const void* value;
  int64_t size;
  int kind;
};

struct Arguments {
  const Argument* items;
  int64_t count;
};

struct Functions {
  XLA_FFI_Error* (*create_launch)(void* recorder, const char* symbol, const void* image,
                                  int64_t image_size, int format, Dimensions dimensions,
                                  uint32_t shared_bytes, int32_t uses_pdl, const Arguments*,
                                  const void* const* dependencies, uint32_t dependency_count,
                                  const void** command);
  XLA_FFI_Error* (*update_launch)(void* recorder, const void* command, const Arguments*);
  void* unused[2];
  XLA_FFI_Error* (*request_stream_capture)(void* recorder);
};

struct Frame {
  void* recorder;
  const Functions* functions;
  int action;
  const void** commands;
  int64_t* command_count;
};

struct Extension {
  size_t struct_size;
  int64_t type;
  int32_t version[2];
  const Extension* next;
  Frame* frame;
};

struct FindExtensionArgs {
  size_t struct_size;
  void* extension_start;
  XLA_FFI_ExecutionContext* context;
  int64_t type;
  const Extension* found;
};

// The function that follows the last one our headers know.
struct Api {
  XLA_FFI_Api known;
  XLA_FFI_Error* (*find_extension)(FindExtensionArgs*);
};

struct RegisterArgs {
  size_t struct_size;
  void* extension_start;
  XLA_FFI_ByteSpan name;
  XLA_FFI_ByteSpan platform;
  XLA_FFI_Handler_Bundle first_four_stages;
  XLA_FFI_Handler* record;
  XLA_FFI_Handler_Traits traits;
};

}  // namespace torch_xla_triton::record
