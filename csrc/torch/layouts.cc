#include "csrc/torch/layouts.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <c10/util/strides.h>

#include "csrc/torch/kernels.h"
#include "csrc/torch/wrappers.h"

namespace torch_xla_triton::tensors {
namespace {

using Tensors = c10::SmallVector<Tensor, 4>;

void Collect(const c10::IValue& value, Tensors& tensors) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) tensors.push_back(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) Collect(item, tensors);
  }
}

const std::string* CauseOfUnknown(const Tensor& tensor) {
  const Wrapper* wrapper = Followed(tensor);
  return wrapper ? UnknownSince(*wrapper) : nullptr;
}

// Whether it is laid out as a new tensor is.
bool IsPlain(const Tensor& tensor) {
  if (const Wrapper* wrapper = Followed(tensor)) {
    const View* view = ViewOf(*wrapper);
    return !view || (HasRowMajorStrides(view->geometry.sizes(), view->geometry.strides()) &&
                     !UnknownSince(*wrapper));
  }
  // The layout of a tensor of another device carries over to its copy.
  bool is_real = (tensor.is_cpu() || tensor.is_cuda()) && tensor.layout() == at::kStrided &&
                 !tensor.is_nested() &&
                 !tensor.key_set().has_any(c10::python_ks |
                                           c10::DispatchKeySet(c10::DispatchKey::Functionalize));
  return !is_real || HasRowMajorStrides(tensor.sizes(), tensor.strides());
}

// Whether its dimensions are in row-major order, gaps and repeats aside.
bool IsOrdered(const Tensor& tensor) {
  if (IsPlain(tensor)) return true;
  int64_t last = INT64_MAX;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) < 2 || !tensor.stride(dim)) continue;
    if (tensor.stride(dim) > last) return false;
    last = tensor.stride(dim);
  }
  return !CauseOfUnknown(tensor);
}

Tensor AsMeta(const Tensor& tensor) {
  const Wrapper* wrapper = Followed(tensor);
  return wrapper ? GeometryOf(*wrapper)
                 : Strided(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

// Its tensors are new, since a meta kernel resizes an `out=` argument, and views share a geometry.
c10::IValue AsMeta(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor geometry = AsMeta(value.toTensor());
    return Strided(geometry.sizes(), geometry.strides(), geometry.scalar_type());
  }
  if (!value.isList()) return value;
  c10::impl::GenericList items = value.toList().copy();
  for (size_t i = 0; i < items.size(); ++i) items.set(i, AsMeta(items.get(i)));
  return items;
}

at::DimVector FormatStrides(at::IntArrayRef sizes, at::MemoryFormat format) {
  if (format == at::MemoryFormat::ChannelsLast && sizes.size() == 4) {
    return at::DimVector(at::IntArrayRef(c10::get_channels_last_strides_2d(sizes)));
  }
  if (format == at::MemoryFormat::ChannelsLast3d && sizes.size() == 5) {
    return at::DimVector(at::IntArrayRef(c10::get_channels_last_strides_3d(sizes)));
  }
  return c10::contiguous_strides(sizes);
}

at::DimVector PointwiseStrides(at::TensorList inputs, const Tensor& result) {
  Bare bare;
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).check_all_same_dtype(false).check_all_same_device(false);
  config.declare_static_dtype_and_device(result.scalar_type(), at::kMeta)
      .add_owned_output(Tensor());
  for (const Tensor& input : inputs) config.add_owned_input(AsMeta(input));
  Tensor output = config.build().output();
  return output.sizes() == result.sizes() ? at::DimVector(output.strides())
                                          : c10::contiguous_strides(result.sizes());
}

at::MemoryFormat FormatBy(Rule rule, at::TensorList inputs) {
  at::MemoryFormat format = inputs[0].suggest_memory_format();
  for (const Tensor& input : inputs.slice(1)) {
    at::MemoryFormat other = input.suggest_memory_format();
    if (rule == Rule::kCommonFormat && other != format) return at::MemoryFormat::Contiguous;
    if (rule == Rule::kAnyFormat && other != at::MemoryFormat::Contiguous) format = other;
  }
  return format;
}

at::DimVector StridesBy(Rule rule, at::TensorList inputs, const Tensor& result) {
  switch (rule) {
    case Rule::kPointwise:
      return PointwiseStrides(inputs, result);
    case Rule::kLikeInput:
      if (inputs[0].sizes() == result.sizes()) return PreservedStrides(inputs[0]);
      break;
    case Rule::kInputFormat:
    case Rule::kLikeInputFormat:
    case Rule::kAnyFormat:
    case Rule::kCommonFormat:
      return FormatStrides(result.sizes(), FormatBy(rule, inputs));
    default:
      break;
  }
  return c10::contiguous_strides(result.sizes());
}

// With one dimension that counts, every layout without gaps is the same.
bool HasOneLayout(const Tensor& tensor) {
  at::IntArrayRef sizes = tensor.sizes();
  return !tensor.numel() ||
         std::count_if(sizes.begin(), sizes.end(), [](int64_t size) { return size > 1; }) < 2;
}

bool GivesRowMajor(Rule rule, at::TensorList inputs) {
  if (rule == Rule::kAlwaysMeta || rule == Rule::kAlwaysUnknown) return false;
  bool is_lenient = rule == Rule::kMeta || rule == Rule::kUnknown;
  return std::all_of(inputs.begin(), inputs.end(), is_lenient ? IsOrdered : IsPlain);
}

// Whether CUDA would convolve without cuDNN's kernels for images, which are those that keep a
// format.
bool IsUnusualConvolution(const OperatorCall& call, at::TensorList inputs) {
  auto argument = [&](const char* name) {
    return call[*call.op.schema().argumentIndexWithName(name)];
  };
  at::DimVector padding = argument("output_padding").toDimVector(),
                stride = argument("stride").toDimVector();
  bool is_overpadded = !padding.empty() && !stride.empty() &&
                       *std::max_element(padding.begin(), padding.end()) >=
                           *std::min_element(stride.begin(), stride.end());
  return is_overpadded || inputs[0].scalar_type() == at::kDouble ||
         !at::globalContext().userEnabledCuDNN() || (inputs[1].dim() == 3 && !IsPlain(inputs[1]));
}

class Follower {
 public:
  Follower(const std::string& name, Rule rule, std::vector<size_t> inputs)
      : name_(name), rule_(rule), inputs_(std::move(inputs)) {}

  void operator()(const OperatorCall& call) const {
    const auto& parameters = call.op.schema().arguments();
    Tensors inputs;
    // An `out=` argument keeps its layout, unless it is resized.
    bool keeps_layout = false;
    auto format = at::MemoryFormat::Preserve;
    for (size_t position : inputs_) Collect(call[position], inputs);
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (parameters[i].is_out()) {
        keeps_layout |=
            !call[i].isTensor() || !Followed(call[i].toTensor()) || call[i].toTensor().numel();
      } else if (parameters[i].name() == "memory_format") {
        format = call[i].toOptional<at::MemoryFormat>().value_or(format);
      } else if (inputs_.empty()) {
        Collect(call[i], inputs);
      }
    }
    bool has_format = format != at::MemoryFormat::Preserve;
    bool is_row_major =
        has_format ? format == at::MemoryFormat::Contiguous : GivesRowMajor(rule_, inputs);
    bool is_ours = call.keys.highestPriorityTypeId() == c10::DispatchKey::XLA ||
                   std::any_of(inputs.begin(), inputs.end(), Followed);
    if (keeps_layout || is_row_major || !is_ours) return call.PassOn();

    // CUDA's kernel takes a number as a tensor, which changes the strides of dimensions of size 1.
    if (auto other = call.op.schema().argumentIndexWithName("other");
        other && call[*other].isScalar()) {
      inputs.push_back(RowMajor({}, at::kFloat));
    }
    bool is_unusual = rule_ == Rule::kAnyFormat && IsUnusualConvolution(call, inputs);
    bool asks_meta = rule_ == Rule::kMeta || rule_ == Rule::kAlwaysMeta;
    Tensors examples = asks_meta ? MetaResults(call) : Tensors();
    // The meta kernel of `stack` sees channels last in some inputs where CUDA's kernel does not.
    if (call.op.schema().name() == "aten::stack" && !examples.empty() &&
        !examples[0].is_contiguous()) {
      examples.clear();
    }
    call.PassOn();
    Tensors results;
    for (size_t i = 0; i < call.size(); ++i) Collect(call[i], results);
    if (has_format) {
      for (const Tensor& result : results) {
        if (Wrapper* wrapper = Followed(result))
          LayOut(*wrapper, FormatStrides(result.sizes(), format));
      }
    } else if (!asks_meta || !Imitate(examples, inputs, results)) {
      ApplyRule(&name_,
                asks_meta    ? Rule::kAlwaysUnknown
                : is_unusual ? Rule::kUnknown
                             : rule_,
                inputs, results);
    }
    // A copy on another device is a real one.
    if (!has_format && rule_ == Rule::kLikeInput && !results[0].is_xla() &&
        !inputs[0].is_contiguous() &&
        results[0].strides() != at::IntArrayRef(PreservedStrides(inputs[0]))) {
      Bare bare;
      const Tensor& copy = results[0];
      call[0] = copy.new_empty_strided(copy.sizes(), PreservedStrides(inputs[0])).copy_(copy);
    }
  }

 private:
  // None if the operator needs values to tell.
  static Tensors MetaResults(const OperatorCall& call) {
    torch::jit::Stack stack;
    for (size_t i = 0; i < call.size(); ++i) stack.push_back(AsMeta(call[i]));
    // A boxed call drops its arguments before it takes several `out=` results from among them.
    const torch::jit::Stack arguments = stack;
    Tensors results;
    try {
      Bare bare;
      call.op.callBoxed(&stack);
    } catch (const std::exception&) {
      return results;
    }
    for (const c10::IValue& result : stack) Collect(result, results);
    return results;
  }

  static bool Imitate(at::TensorList examples, at::TensorList inputs, at::TensorList results) {
    auto is_unknown = [](const Tensor& input) { return CauseOfUnknown(input); };
    if (examples.size() != results.size() || std::any_of(inputs.begin(), inputs.end(), is_unknown))
      return false;
    for (size_t i = 0; i < results.size(); ++i) {
      Wrapper* wrapper = Followed(results[i]);
      if (wrapper && examples[i].sizes() == results[i].sizes())
        LayOut(*wrapper, PreservedStrides(examples[i]));
    }
    return true;
  }

  std::string name_;
  Rule rule_;
  std::vector<size_t> inputs_;
};

}  // namespace

at::DimVector PreservedStrides(const Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return at::DimVector(tensor.strides());
  return at::DimVector(at::IntArrayRef(at::infer_dense_strides(tensor.sizes(), tensor.strides())));
}

void ApplyRule(const std::string* name, Rule rule, at::TensorList inputs, at::TensorList results) {
  const std::string* unknown_since = nullptr;
  if (rule != Rule::kRowMajor) {
    bool is_known =
        rule != Rule::kAlwaysUnknown && (rule != Rule::kUnknown || GivesRowMajor(rule, inputs));
    if (rule == Rule::kLikeInputFormat) {
      is_known =
          IsOrdered(inputs[0]) || inputs[0].suggest_memory_format() != at::MemoryFormat::Contiguous;
    }
    if (!is_known) unknown_since = name;
    for (const Tensor& input : inputs) {
      if (const std::string* cause = CauseOfUnknown(input)) unknown_since = cause;
    }
  }
  for (const Tensor& result : results) {
    Wrapper* wrapper = Followed(result);
    auto is_result = [&](const Tensor& input) { return input.is_same(result); };
    if (!wrapper || std::any_of(inputs.begin(), inputs.end(), is_result)) continue;
    LayOut(*wrapper, StridesBy(rule, inputs, result),
           HasOneLayout(result) ? nullptr : unknown_since);
  }
}

void FollowRule(const std::string& name, c10::DispatchKey key, Rule rule,
                std::vector<size_t> inputs) {
  Override(name, key, Follower(name, rule, std::move(inputs)));
}

}  // namespace torch_xla_triton::tensors
