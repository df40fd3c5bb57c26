// Runs an image classifier on a batch of grey images, and prints each image's best class.
#include <propfan/propfan.h>

#include <algorithm>
#include <iostream>

int main(int count, char** arguments) {
  if (count != 2) {
    std::cerr << "usage: classify MODEL.onnx\n";
    return 2;
  }
  try {
    propfan::BuildOptions options;
    options.max_batch_size = 2;
    const auto engine = propfan::Engine::build(arguments[1], options);
    const propfan::Port port = engine.inputs().at(0);

    const propfan::Tensor images(propfan::DataType::float32, port.range.opt);
    std::fill_n(images.data<float>(), images.size(), 0.5F);

    auto context = engine.make_context();
    const propfan::Tensor scores = context.run({{port.name, images}}).front().second;

    const std::int64_t classes = scores.shape().back();
    for (std::int64_t row = 0; row < scores.size() / classes; ++row) {
      const float* first = scores.data<float>() + row * classes;
      std::cout << "image " << row << ": class " << std::max_element(first, first + classes) - first << '\n';
    }
  } catch (const propfan::Error& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 2;
  }
}
