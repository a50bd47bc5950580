// x * sigmoid(x) in C++: once for autograd to differentiate, and once with a hand-written backward.
#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor swish(const at::Tensor& x) { return x * x.sigmoid(); }

struct Swish : torch::autograd::Function<Swish> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& x) {
    auto gate = x.sigmoid();
    auto y = x * gate;
    ctx->save_for_backward({gate, y});
    return y;
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const auto saved = ctx->get_saved_variables();
    const auto &gate = saved[0], &y = saved[1];
    return {(gate + y).addcmul_(gate, y, -1).mul_(grads[0])};
  }
};

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("autograd", &swish);
  module.def("by_hand", [](const at::Tensor& x) { return Swish::apply(x); });
}
