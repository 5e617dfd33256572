// The least of a PJRT plugin: a version and errors. Each test adds the entries that it calls.
#pragma once

#include <string>

#include "pjrt_c_api.h"

struct PJRT_Error {
  std::string message;
};

namespace fake_pjrt {

inline PJRT_Api MakeApi() {
  PJRT_Api api{};
  api.struct_size = PJRT_Api_STRUCT_SIZE;
  api.pjrt_api_version = {PJRT_Api_Version_STRUCT_SIZE, nullptr, PJRT_API_MAJOR, PJRT_API_MINOR};
  api.PJRT_Error_Destroy = [](auto* args) { delete args->error; };
  api.PJRT_Error_Message = [](auto* args) {
    args->message = args->error->message.data();
    args->message_size = args->error->message.size();
  };
  api.PJRT_Client_AddressableDevices = [](auto*) -> PJRT_Error* { return nullptr; };
  return api;
}

}  // namespace fake_pjrt
