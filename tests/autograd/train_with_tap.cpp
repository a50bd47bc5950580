// Trains a two-layer network in libtorch, with the default tap on one layer and a callback on the other.
#include <gradlight/tap.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

int main() {
  torch::manual_seed(0);
  torch::nn::Linear first(4, 8), second(8, 1);
  auto x = torch::randn({16, 4}), y = torch::randn({16, 1});
  torch::optim::SGD optimizer({first->weight, first->bias, second->weight, second->bias}, 0.1);
  for (int step = 0; step < 3; ++step) {
    double norm = 0;
    auto keep = [&norm](const std::string&, const at::Tensor& grad) { norm = grad.norm().item<double>(); };
    auto hidden = gradlight::tap(first(x), "hidden").relu_();
    auto loss = (gradlight::tap(second(hidden), "out", keep) - y).square().mean();
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    std::cout << "out: norm=" << norm << '\n';
  }
}
