// A torch device whose memory is the host's and whose kernels are the CPU's.
//
// Each operation runs on CPU tensors that share the memory of its arguments, and its results are relabelled
// as the device's. As on a GPU, tensors of different devices cannot be mixed. `plugin.py` does the rest.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <unordered_set>

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IValue;
using c10::Storage;
using c10::Stream;
using torch::jit::Stack;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex kMostDevices = 2;
thread_local DeviceIndex current = 0;

// `Counts` in `plugin.py` describes these.
enum Count { kReads, kBlockingUploads, kWaits, kLastWaited, kCuts, kLongestGraph, kGraphs, kBytes, kPeakBytes, kCounts };
std::atomic<int64_t> counts[kCounts];
bool checks_bounds = true;

void raise_to(Count count, int64_t value) { counts[count] = std::max<int64_t>(counts[count], value); }

// TorchTPU compiles the operations between two reads, waits or events as one graph, once for each set of shapes.
struct Graph {
  std::mutex mutex;
  std::unordered_set<size_t> seen;
  size_t hash = 0;
  int64_t length = 0;

  void add(size_t operation) {
    std::lock_guard<std::mutex> lock(mutex);
    hash = c10::hash_combine(hash, operation);
    raise_to(kLongestGraph, ++length);
  }
  void cut() {
    std::lock_guard<std::mutex> lock(mutex);
    if (length) counts[kCuts]++, counts[kGraphs] += seen.insert(hash).second;
    hash = length = 0;
  }
} graph;

void count_read() { counts[kReads]++, graph.cut(); }
void count_wait(DeviceIndex index) { counts[kWaits]++, counts[kLastWaited] = index, graph.cut(); }

const at::Generator& generator_of(int64_t index) {
  static auto* all = new std::vector<at::Generator>{at::detail::createCPUGenerator(), at::detail::createCPUGenerator()};
  return all->at(index < 0 ? current : index);
}
at::Generator generator(int64_t index) { return generator_of(index); }

// Memory

struct Block {
  c10::DataPtr memory;
  int64_t bytes;
  ~Block() { counts[kBytes] -= bytes; }
};

c10::DataPtr adopt(c10::DataPtr memory, size_t bytes, Device device) {
  raise_to(kPeakBytes, counts[kBytes] += bytes);
  void* data = memory.get();
  auto* block = new Block{std::move(memory), static_cast<int64_t>(bytes)};
  return {data, block, [](void* each) { delete static_cast<Block*>(each); }, device};
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return adopt(c10::GetCPUAllocator()->allocate(bytes), bytes, Device(kType, current));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

struct PinnedAllocator : Allocator {
  static inline std::mutex mutex;
  static inline std::unordered_set<const void*> blocks;

  c10::DataPtr allocate(size_t bytes) override {
    std::lock_guard<std::mutex> lock(mutex);
    void* data = c10::alloc_cpu(bytes + 1);
    blocks.insert(data);
    return {data, data, release, Device(c10::kCPU)};
  }
  static void release(void* data) {
    std::lock_guard<std::mutex> lock(mutex);
    blocks.erase(data);
    c10::free_cpu(data);
  }
} pinned;

void set_layout(const Tensor& tensor, const Storage& storage, const Tensor& like) {
  auto* impl = tensor.unsafeGetTensorImpl();
  if (!tensor.storage().is_alias_of(storage)) impl->set_storage_keep_dtype(storage);
  if (tensor.sizes() != like.sizes() || tensor.strides() != like.strides() || tensor.storage_offset() != like.storage_offset())
    impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
}

Tensor tensor_in(Storage storage, const Tensor& like) {
  auto key = storage.device_type() == kType ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  set_layout(tensor, tensor.storage(), like);
  return tensor;
}

// Lends the device's tensors to the CPU for one operation, and takes the results back.
class Loan {
 public:
  std::optional<Device> device;
  bool mixes_cpu = false, mixes_devices = false;
  size_t shapes = 0;

  Tensor lend(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (tensor.device().type() != kType) {
      mixes_cpu |= tensor.dim() > 0;
      return tensor;
    }
    for (auto size : tensor.sizes()) shapes = c10::hash_combine(shapes, size);
    for (auto& [own, lent] : tensors_)
      if (own.is_same(tensor)) return lent;
    return tensors_.emplace_back(tensor, tensor_in(lend(tensor.storage()), tensor)).second;
  }

  IValue lend(const IValue& value) {
    if (value.isStorage()) return lend(value.toStorage());
    if (value.isDevice() && value.toDevice().type() == kType) {
      device = Device(kType, value.toDevice().has_index() ? value.toDevice().index() : current);
      return Device(c10::kCPU);
    }
    return map(value, [&](const Tensor& each) { return lend(each); });
  }

  // The operation may have resized an argument, or pointed it at other memory.
  void settle() {
    for (auto& [own, lent] : storages_)
      if (own.data() != lent.data()) hand_over(lent, own);
    for (auto& [own, lent] : tensors_) set_layout(own, take(lent.storage()), lent);
  }

  Tensor take(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& [own, lent] : tensors_)
      if (lent.is_same(tensor)) return own;
    for (auto& [own, lent] : tensors_)
      if (lent.is_alias_of(tensor)) {  // In inference mode, a view must keep the kind of its base.
        auto view = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, Storage(own.storage()), own.key_set(), tensor.dtype());
        set_layout(view, own.storage(), tensor);
        return view;
      }
    return tensor_in(take(tensor.storage()), tensor);
  }

  IValue take(const IValue& value) { return map(value, [&](const Tensor& each) { return take(each); }); }

 private:
  std::vector<std::pair<Tensor, Tensor>> tensors_;
  std::vector<std::pair<Storage, Storage>> storages_;

  static IValue map(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
    if (value.isTensor()) return function(value.toTensor());
    if (!value.isList()) return value;
    c10::impl::GenericList mapped(value.toList().elementType());
    for (const IValue& item : value.toListRef()) mapped.push_back(map(item, function));
    return mapped;
  }

  // A collective goes on after its call has returned, so the CPU's storage keeps the device's alive.
  static c10::DataPtr borrowed(const Storage& own) {
    return {own.mutable_data(), new Storage(own), [](void* each) { delete static_cast<Storage*>(each); }, Device(c10::kCPU)};
  }

  Storage lend(const Storage& storage) {
    mixes_devices |= device && *device != storage.device();
    device = storage.device();
    for (auto& [own, lent] : storages_)
      if (own.is_alias_of(storage)) return lent;
    Storage lent(Storage::use_byte_size_t(), storage.nbytes(), borrowed(storage), c10::GetCPUAllocator(), true);
    return storages_.emplace_back(storage, lent).second;
  }

  Storage take(const Storage& storage) {
    for (auto& [own, lent] : storages_)
      if (lent.is_alias_of(storage)) return own;
    Storage own(Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, *device), &allocator, true);
    hand_over(storage, own);
    return storages_.emplace_back(own, storage).first;
  }

  void hand_over(const Storage& from, const Storage& to) {
    to.set_data_ptr_noswap(adopt(from.set_data_ptr(c10::DataPtr(nullptr, Device(c10::kCPU))), from.nbytes(), *device));
    to.set_nbytes(from.nbytes());
    from.set_data_ptr_noswap(borrowed(to));
  }
};

// Operations

// While this exists, the CPU's kernels draw from the device's generator.
struct OwnRandomNumbers {
  at::Generator host = at::detail::getDefaultCPUGenerator(), own;
  explicit OwnRandomNumbers(Device device) : own(generator(device.index())) { exchange(); }
  ~OwnRandomNumbers() { exchange(); }
  void exchange() {
    auto state = host.get_state();
    host.set_state(own.get_state());
    own.set_state(state);
  }
};

bool is_tensor(const IValue& value) { return value.isTensor() && value.toTensor().defined(); }

void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  const auto& name = op.schema().name();
  const bool is_indexing = name == "aten::index" || name == "aten::_index_put_impl_";
  const size_t first = stack->size() - op.schema().arguments().size();
  Loan loan;
  Stack call;
  for (size_t at = first; at < stack->size(); at++) {
    TORCH_CHECK(!(*stack)[at].isGenerator(), "Expected a generator of the device, but ", name, " got the CPU's");
    call.push_back(loan.lend((*stack)[at]));
  }
  TORCH_CHECK(
      !loan.mixes_devices && (is_indexing || !loan.mixes_cpu),
      "Expected all tensors to be on the same device, but ", name, " got several");
  counts[kBlockingUploads] += loan.mixes_cpu;
  graph.add(c10::hash_combine(loan.shapes, std::hash<std::string>()(name)));
  // Indexing reads only a mask, for which it has already called `nonzero`.
  const bool has_open_shape = op.hasTag(at::Tag::dynamic_output_shape) && !is_indexing;
  if (has_open_shape || op.hasTag(at::Tag::data_dependent_output)) count_read();
  {
    c10::impl::ExcludeDispatchKeyGuard plainly(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    std::optional<OwnRandomNumbers> random;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) random.emplace(*loan.device);
    Stack again = checks_bounds ? Stack() : call;
    try {
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &call);
    } catch (const c10::Error& error) {
      if (checks_bounds || !std::strstr(error.what_without_backtrace(), "out of ")) throw;
      // A TPU carries on with some other index.
      for (auto& value : call = again)
        if (is_tensor(value) && value.toTensor().scalar_type() == at::kLong)
          value = value.toTensor().mul(0);
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &call);
    }
  }
  loan.settle();
  stack->resize(first);
  for (const auto& result : call) stack->push_back(loan.take(result));
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (from.is_cpu() && from.data_ptr() == to.data_ptr()) return to;  // Gloo's result, which is in place already.
  if (to.is_cpu()) count_read();
  counts[kBlockingUploads] += from.is_cpu() && !non_blocking;
  Loan loan;
  loan.lend(to).copy_(loan.lend(from));
  return to;
}

// The CPU is very slow at products in half precision, so these add up in float32, as a GPU does.
void run_widened(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const auto type = arguments[0].toTensor().scalar_type();
  bool is_half = c10::isReducedFloatingType(type);
  for (const auto& each : arguments) is_half &= !is_tensor(each) || each.toTensor().scalar_type() == type;
  auto convert = [&](size_t count, at::ScalarType to) {
    for (auto each = stack->end() - count; is_half && each != stack->end(); each++)
      if (is_tensor(*each)) *each = each->toTensor().to(to);
  };
  convert(arguments.size(), at::kFloat);
  run_on_cpu(op, stack);
  convert(op.schema().returns().size(), type);
}

// torch gives other devices' convolutions their own operators, which have no CPU kernel.
void convolve(const c10::OperatorHandle&, Stack* stack) {
  run_widened(c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", ""), stack);
}

void convolve_backward(const c10::OperatorHandle&, Stack* stack) {
  auto gradient = stack->end() - 10;
  stack->insert(gradient + 3, IValue(std::vector<int64_t>{gradient->toTensor().size(1)}));  // The bias's shape.
  run_widened(c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution_backward", ""), stack);
}

// Gloo works on the lent tensors, and may do so after the call has returned.
void communicate(const c10::OperatorHandle& op, Stack* stack) {
  Loan loan;
  for (auto at = stack->end() - op.schema().arguments().size(); at != stack->end(); at++) *at = loan.lend(*at);
  if (!loan.device) return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  TORCH_CHECK(!loan.mixes_cpu && !loan.mixes_devices, "Expected all tensors of a collective to be on the same device");
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (auto at = stack->end() - op.schema().returns().size(); at != stack->end(); at++) *at = loan.take(*at);
}

// The runtime. All work is done when its call returns, so streams and events have nothing to do.

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kMostDevices; }
  Device getDevice() const override { return Device(kType, current); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.has_index() ? device.index() : current; }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override { graph.cut(); }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream& stream) const override { count_wait(stream.device_index()); }
  void synchronizeDevice(const DeviceIndex index) const override { count_wait(index); }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return generator_of(index); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard<std::mutex> lock(pinned.mutex);
    return pinned.blocks.count(data);
  }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    auto memory = adopt(c10::GetCPUAllocator()->allocate(bytes), bytes, storage.device());
    if (size_t kept = std::min(bytes, storage.nbytes())) std::memcpy(memory.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

template <c10::KernelFunction::BoxedKernelFunction* function>
torch::CppFunction boxed() { return torch::CppFunction::makeFromBoxedFunction<function>(); }

}  // namespace

TORCH_LIBRARY(second_device, library) {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("generator", generator);
  library.def("skip_bounds_checks", [] { checks_bounds = false; });
  library.def("counts", [] { return std::vector<int64_t>(counts, counts + kCounts); });
  library.def("reset_peaks", [] { graph.cut(), counts[kLongestGraph] = 0, counts[kPeakBytes] = counts[kBytes].load(); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(boxed<run_on_cpu>()); }
TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) { library.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", copy_from);
  library.impl("convolution_overrideable", boxed<convolve>());
  library.impl("convolution_backward_overrideable", boxed<convolve_backward>());
  for (auto name : {"mm", "addmm", "bmm"}) library.impl(name, boxed<run_widened>());
  // Their generic kernels differ from the CPU's and CUDA's in the dtypes that they accept.
  for (auto name : {"native_layer_norm", "native_group_norm"}) library.impl(name, boxed<run_on_cpu>());
}

// torch's own kernels for this device type would hand its tensors to Gloo, so these come before them.
// An autograd key would not do, because DTensor communicates below autograd.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  for (auto name : {"allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_",
                    "allgather_into_tensor_coalesced_", "barrier"})
    library.impl(name, boxed<communicate>());
}
