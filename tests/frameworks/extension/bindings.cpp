#include <ATen/cuda/CUDAContext.h>
#include <torch/extension.h>

template <class T, bool negated> void launch_cube(T* y, const T* x, int n, cudaStream_t stream);
void launch_plain_cube(double* y, const double* x, int n);
torch::Tensor ripple(const torch::Tensor& x, double rate, const c10::optional<torch::Tensor>& shift);

enum class Sign { kept, flipped };

torch::Tensor cube(torch::Tensor x, Sign sign) {
  auto y = torch::empty_like(x);
  if (sign == Sign::flipped) {
    launch_cube<double, true>(y.data_ptr<double>(), x.data_ptr<double>(), x.numel(), at::cuda::getCurrentCUDAStream());
  } else {
    launch_plain_cube(y.data_ptr<double>(), x.data_ptr<double>(), x.numel());
  }
  return y;
}

torch::Tensor halve_on_the_cpu(const torch::Tensor& x) {
  TORCH_CHECK(x.device().is_cpu());
  return x / 2;
}

struct Cube : torch::autograd::Function<Cube> {
  static torch::Tensor forward(torch::autograd::AutogradContext* context, torch::Tensor x) {
    context->save_for_backward({x});
    context->saved_data["power"] = 3;
    return cube(x, Sign::kept);
  }
};

struct Settings { int level; };

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  using namespace pybind11::literals;
  m.doc() = "An extension of three files";
  m.attr("version") = 3;
  py::enum_<Sign>(m, "Sign").value("kept", Sign::kept).value("flipped", Sign::flipped);
  py::class_<Settings>(m, "Settings").def(py::init<>()).def_readwrite("level", &Settings::level);
  m.def("wave", &ripple, "a sine", py::arg("x"), "rate"_a = 2.0, py::arg("shift") = py::none());
  m.def("cube", torch::wrap_pybind_function(cube), py::call_guard<py::gil_scoped_release>());
  m.def("cube", [](torch::Tensor x) { return Cube::apply(x); });
  m.def_submodule("cpu").def("halve", &halve_on_the_cpu);
}

TORCH_LIBRARY(rg_tests, m) {
  m.def("rippled(Tensor x, float rate=3.0, Tensor? shift=None) -> Tensor");
  m.def("halved", halve_on_the_cpu);
}
TORCH_LIBRARY_IMPL(rg_tests, CUDA, m) { m.impl("rippled", TORCH_FN(ripple)); }
TORCH_LIBRARY_IMPL(rg_tests, Meta, m) {
  m.impl("rippled", [](const torch::Tensor& x, double, const c10::optional<torch::Tensor>&) { return at::empty_like(x); });
}
