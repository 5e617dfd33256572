#include "csrc/ffi/batch.h"

#include <algorithm>
#include <string>

#include "csrc/ffi/reader.h"

namespace torch_xla_triton {
namespace {

template <typename Value>
Value Get(const ffi::Dictionary& dictionary, const std::string& name) {
  auto value = dictionary.get<Value>(name);
  if (!value.has_value()) Damaged("it has no attribute '" + name + "' of the right type");
  return *value;
}

std::vector<KernelCall> ReadCalls(const ffi::Dictionary& calls) {
  std::vector<KernelCall> read;
  for (size_t i = 0; i < calls.size(); ++i) {
    auto call = Get<ffi::Dictionary>(calls, std::to_string(i));
    read.push_back({Get<std::string_view>(call, "name"), Get<std::string_view>(call, "digest"),
                    Get<Words>(call, "grid"), Get<Words>(call, "parameters")});
  }
  return read;
}

// PackParameters checks this for each launch. In a batch, one launch could also overwrite the input
// of another.
void CheckInputsAreSeparate(Words aliases, std::vector<Buffer> buffers) {
  for (size_t i = 0; i < aliases.size(); i += 2) buffers.at(aliases[i]).size = 0;
  std::vector<void*> outputs;
  for (const Buffer& buffer : buffers) {
    if (buffer.is_result && buffer.size) outputs.push_back(buffer.address);
  }
  std::sort(outputs.begin(), outputs.end());
  for (const Buffer& buffer : buffers) {
    if (!buffer.is_result && buffer.size &&
        std::binary_search(outputs.begin(), outputs.end(), buffer.address)) {
      throw std::runtime_error(kInputSharesWithOutput);
    }
  }
}

}  // namespace

void ForEachStep(const ffi::Dictionary& calls, Words steps, Words aliases,
                 const std::vector<Buffer>& buffers,
                 const std::function<void(const Step&)>& visit) {
  CheckInputsAreSeparate(aliases, buffers);
  std::vector<KernelCall> distinct = ReadCalls(calls);
  Step step{};
  for (Reader reader(steps.begin(), steps.size()); !reader.done(); ++step.position) {
    step.call_number = reader.Read("call", 0, int64_t(distinct.size()) - 1);
    step.call = distinct[step.call_number];
    size_t operands = reader.Read("operand count", 0, steps.size());
    step.places.resize(operands + reader.Read("result count", 0, steps.size()));
    step.buffers.resize(step.places.size());
    for (size_t i = 0; i < step.places.size(); ++i) {
      step.places[i] = reader.Read("buffer", 0, int64_t(buffers.size()) - 1);
      step.buffers[i] = buffers[step.places[i]];
      step.buffers[i].is_result = i >= operands;
    }
    NameFailure({step.call.name}, [&] { visit(step); });
  }
}

}  // namespace torch_xla_triton
