// Takes an engine's device memory from the tensors that a Python function returns.
#include <map>
#include <mutex>

#include "callback.h"

namespace propfan::python {
namespace {

class FunctionAllocator final : public Allocator {
 public:
  explicit FunctionAllocator(nb::handle function) : function_(function) {}

  void* allocate(Device device, std::size_t bytes, std::size_t alignment) override {
    // No framework lets a caller choose the alignment.
    std::size_t space = bytes + alignment;
    return function_.with([&](nb::handle function) {
      const nb::object block = request(function, device, space);
      void* data = nb::cast<const Borrowed&>(block).view.data;
      std::align(alignment, bytes, data, space);
      const std::scoped_lock lock(mutex_);
      if (!blocks_.try_emplace(data, block).second) {
        throw Error(ErrorCode::invalid_argument, "the allocator gave memory that is still in use");
      }
      return data;
    });
  }

  void deallocate(Device /*device*/, void* data, std::size_t /*bytes*/) noexcept override {
    std::unique_lock lock(mutex_);
    const auto block = blocks_.extract(data);
    lock.unlock();  // letting go of the block waits for the GIL
  }

 private:
  static nb::object request(nb::handle function, Device device, std::size_t bytes) {
    const std::string wanted = std::to_string(bytes) + " bytes on " + to_string(device);
    nb::object block;
    try {
      block = function(bytes, to_python(to_string(device)));
    } catch (const nb::python_error& error) {
      throw Error(ErrorCode::out_of_memory, "the allocator gave no " + wanted + ": " + nb::repr(error.value()).c_str());
    }
    const TensorView& view = nb::cast<const Borrowed&>(block).view;
    const std::size_t given = view.is_contiguous() ? element_count(view.shape) * size_of(view.type) : 0;
    if (given < bytes || view.device != device) {
      throw Error(ErrorCode::invalid_argument, "the allocator was asked for " + wanted + ", but gave " +
                                                   std::to_string(given) + " dense bytes on " + to_string(view.device));
    }
    return block;
  }

  Callback function_;
  std::mutex mutex_;
  std::map<void*, Callback> blocks_;
};

}  // namespace

std::shared_ptr<Allocator> to_allocator(nb::handle function) {
  return function.is_none() ? nullptr : std::make_shared<FunctionAllocator>(function);
}

}  // namespace propfan::python
