// XLA's side of the FFI: its function table, and the call frames that it gives a handler.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "csrc/ffi/record_abi.h"
#include "xla/ffi/api/c_api.h"

struct XLA_FFI_Error {
  std::string message;
};

struct XLA_FFI_ExecutionContext {
  void* stream = nullptr;
  const torch_xla_triton::record::Extension* recording = nullptr;
};

namespace fake_ffi {

using Bytes = std::vector<char>;
using Words = std::vector<int64_t>;

// The bytes of a kernel parameter.
template <typename Value>
std::string BytesOf(Value value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

inline XLA_FFI_Api& Api() {
  namespace record = torch_xla_triton::record;
  static record::Api table = [] {
    record::Api table{};
    table.known.struct_size = sizeof(table);
    table.known.XLA_FFI_Error_Create = [](auto* args) { return new XLA_FFI_Error{args->message}; };
    table.known.XLA_FFI_Error_GetMessage = [](auto* args) {
      args->message = args->error->message.c_str();
    };
    table.known.XLA_FFI_Error_Destroy = [](auto* args) { delete args->error; };
    table.known.XLA_FFI_Stream_Get = [](auto* args) -> XLA_FFI_Error* {
      args->stream = args->ctx->stream;
      return nullptr;
    };
    table.find_extension = [](auto* args) -> XLA_FFI_Error* {
      args->found = args->type == record::kExtensionType ? args->context->recording : nullptr;
      return nullptr;
    };
    return table;
  }();
  return table.known;
}

// Asks for a handler's metadata, as a plugin does when the handler is registered.
inline XLA_FFI_Handler_Traits TraitsOf(XLA_FFI_Handler* handler) {
  XLA_FFI_Metadata metadata{};
  metadata.struct_size = XLA_FFI_Metadata_STRUCT_SIZE;
  XLA_FFI_Metadata_Extension extension{
      {XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata, nullptr}, &metadata};
  XLA_FFI_CallFrame frame{};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.extension_start = &extension.extension_base;
  frame.api = &Api();
  handler(&frame);
  return metadata.traits;
}

struct Attribute;
// XLA passes them sorted by name.
using Attributes = std::map<std::string, Attribute>;
struct Attribute : std::variant<std::string, Words, std::shared_ptr<Attributes>> {
  using variant::variant;
};

inline Attribute Nested(Attributes attributes) {
  return std::make_shared<Attributes>(std::move(attributes));
}

// Attributes in the layout of the C API.
struct Encoded {
  explicit Encoded(Attributes& attributes) {
    auto span = [&](const std::string& text) {
      return &spans.emplace_back(XLA_FFI_ByteSpan{text.data(), text.size()});
    };
    for (auto& [name, value] : attributes) {
      names.push_back(span(name));
      if (auto* words = std::get_if<Words>(&value)) {
        types.push_back(XLA_FFI_AttrType_ARRAY);
        values.push_back(&arrays.emplace_back(
            XLA_FFI_Array{XLA_FFI_DataType_S64, words->size(), words->data()}));
      } else if (auto* text = std::get_if<std::string>(&value)) {
        types.push_back(XLA_FFI_AttrType_STRING);
        values.push_back(span(*text));
      } else {
        types.push_back(XLA_FFI_AttrType_DICTIONARY);
        values.push_back(&nested.emplace_back(*std::get<2>(value)).table);
      }
    }
    table = {XLA_FFI_Attrs_STRUCT_SIZE,
             nullptr,
             int64_t(names.size()),
             types.data(),
             names.data(),
             values.data()};
  }

  XLA_FFI_Attrs table;
  std::deque<XLA_FFI_ByteSpan> spans;
  std::deque<XLA_FFI_Array> arrays;
  std::list<Encoded> nested;
  std::vector<XLA_FFI_AttrType> types;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> values;
};

struct Call {
  std::vector<Bytes> operands;
  std::vector<Bytes> results;
  Attributes attributes;
  XLA_FFI_ExecutionContext context;

  // The handler's error, or the empty string.
  std::string Run(XLA_FFI_Handler* handler, int stage = XLA_FFI_ExecutionStage_EXECUTE) {
    std::deque<int64_t> sizes;
    std::deque<XLA_FFI_Buffer> buffers;
    auto describe = [&](std::vector<Bytes>& group) {
      std::vector<void*> described;
      for (Bytes& bytes : group) {
        described.push_back(&buffers.emplace_back(
            XLA_FFI_Buffer{XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType_U8, bytes.data(),
                           1, &sizes.emplace_back(bytes.size())}));
      }
      return described;
    };
    std::vector<void*> args = describe(operands), rets = describe(results);
    std::vector arg_types(args.size(), XLA_FFI_ArgType_BUFFER);
    std::vector ret_types(rets.size(), XLA_FFI_RetType_BUFFER);

    Encoded encoded(attributes);
    XLA_FFI_CallFrame frame{
        XLA_FFI_CallFrame_STRUCT_SIZE,
        nullptr,
        &Api(),
        &context,
        XLA_FFI_ExecutionStage(stage),
        {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(args.size()), arg_types.data(), args.data()},
        {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(rets.size()), ret_types.data(), rets.data()},
        encoded.table,
        nullptr};
    std::unique_ptr<XLA_FFI_Error> error(handler(&frame));
    return error ? error->message : "";
  }
};

}  // namespace fake_ffi
