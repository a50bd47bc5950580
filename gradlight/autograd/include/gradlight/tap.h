// A tap for libtorch: an identity that calls back with the gradient passing through it.
//
//   auto hidden = gradlight::tap(layer->forward(x), "hidden");
//
// Autograd never calls a module's `backward` method. It runs the nodes that forward left behind, so watching a
// gradient means leaving a node there. Header-only; needs nothing but libtorch.
#pragma once

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <functional>
#include <iostream>
#include <sstream>
#include <string>
#include <utility>

namespace gradlight {

// Runs on autograd's thread, which for CUDA is not the one that called backward().
using TapCallback = std::function<void(const std::string& label, const at::Tensor& grad)>;

// The default callback. Reading the value waits for the device.
inline void print_abs_mean(const std::string& label, const at::Tensor& grad) {
  const auto dtype = grad.is_mps() ? at::kFloat : at::kDouble;
  std::ostringstream line;  // written in one piece, so that threads do not mix their lines
  line << label << ": abs_mean=" << grad.detach().abs().mean(dtype).item<double>() << '\n';
  std::cout << line.str() << std::flush;
}

// Forward copies, so that the result can be changed in place. No tensor is saved.
struct Tap : torch::autograd::Function<Tap> {
  static at::Tensor forward(torch::autograd::AutogradContext* ctx, const at::Tensor& x, std::string label,
                            TapCallback callback) {
    auto listener = c10::make_intrusive<Listener>();
    listener->label = std::move(label);
    listener->callback = std::move(callback);
    ctx->saved_data["listener"] = c10::IValue::make_capsule(std::move(listener));
    return x.clone();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* ctx,
                                                 torch::autograd::variable_list grads) {
    const auto capsule = ctx->saved_data["listener"].toCapsule();
    const auto& listener = static_cast<const Listener&>(*capsule);
    listener.callback(listener.label, grads[0]);
    return {grads[0], at::Tensor(), at::Tensor()};
  }

 private:
  // saved_data holds only IValues, and a capsule is the IValue for an arbitrary object.
  struct Listener : torch::CustomClassHolder {
    std::string label;
    TapCallback callback;
  };
};

inline at::Tensor tap(const at::Tensor& x, std::string label, TapCallback callback = print_abs_mean) {
  TORCH_CHECK(callback, "gradlight::tap \"", label, "\" needs a callback.");
  return Tap::apply(x, std::move(label), std::move(callback));
}

}  // namespace gradlight
