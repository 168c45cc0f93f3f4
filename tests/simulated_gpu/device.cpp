// A "cuda" device for a CPU build of torch. Its tensors lie in RAM, and its kernels are the CPU's.
// It refuses what a GPU refuses, counts its memory, and orders every access by vector clocks to find stream races.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <mutex>
#include <set>

using at::Tensor;

constexpr int MOST_GPUS = 4;
constexpr int STREAMS = 32;
constexpr int HOST = STREAMS;  // The host's clock comes after those of the streams.
constexpr size_t GRANULE = 512;  // CUDA's caching allocator rounds every size up to this.

// native.py reads and sets these.
extern "C" {
int64_t clocks[STREAMS + 1][STREAMS];  // clocks[a][b] is the last kernel of b that a is known to come after.
struct {
  int64_t bytes, peak_bytes, pinned_bytes, kernels, allocations;
} counts;
void (*report)(const char* kind, const char* what);
}

namespace {

thread_local int current_device = 0;
thread_local int current_stream = 0;
std::recursive_mutex mutex;

// ---- Memory ----

struct Access {
  size_t start, end;
  bool writes;
  int stream;
  int64_t tick;
  const char* op;
};

struct Block {
  void* data;
  size_t bytes;
  std::vector<Access> accesses;
};

// Read at each use, since a rank that is forked gets its environment late.
double setting(const char* name, double otherwise) {
  const char* text = getenv(name);
  return text ? atof(text) : otherwise;
}

void check_room(size_t bytes) {
  double total = setting("SIMULATED_GPU_BYTES", 80e9);
  double free = total - setting("SIMULATED_GPU_TAKEN_BYTES", 0) - setting("SIMULATED_GPU_RUNTIME_BYTES", 0) - counts.bytes;
  TORCH_CHECK_WITH(OutOfMemoryError, !bytes || bytes <= free, "CUDA out of memory. Tried to allocate ", bytes,
                   " bytes. GPU ", current_device, " has a total capacity of ", (int64_t)total, " bytes of which ",
                   (int64_t)free, " bytes is free.");
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    std::lock_guard held(mutex);
    size_t rounded = (bytes + GRANULE - 1) / GRANULE * GRANULE;
    check_room(rounded);
    auto* block = new Block{bytes ? aligned_alloc(GRANULE, rounded) : nullptr, rounded};
    if (bytes) memset(block->data, 0xff, bytes);  // That is NaN, since a GPU's new memory is not zeros.
    counts.bytes += rounded;
    counts.peak_bytes = std::max(counts.peak_bytes, counts.bytes);
    counts.allocations++;
    return {block->data, block, release, {c10::kCUDA, (c10::DeviceIndex)current_device}};
  }
  static void release(void* context) {
    std::lock_guard held(mutex);
    auto* block = (Block*)context;
    counts.bytes -= block->bytes;
    free(block->data);
    delete block;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} device_allocator;

// It counts the bytes that were asked for. How torch rounds and caches them is not simulated.
std::unordered_map<const void*, size_t> pinned_blocks;
struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    std::lock_guard held(mutex);
    void* data = aligned_alloc(GRANULE, (bytes / GRANULE + 1) * GRANULE);
    pinned_blocks[data] = bytes;
    counts.pinned_bytes += bytes;
    return {data, data, release, c10::kCPU};
  }
  static void release(void* data) {
    std::lock_guard held(mutex);
    counts.pinned_bytes -= pinned_blocks.extract(data).mapped();
    free(data);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} pinned_allocator;

// ---- Streams ----

void come_after(int later, int earlier) {
  for (int stream = 0; stream < STREAMS; stream++)
    clocks[later][stream] = std::max(clocks[later][stream], clocks[earlier][stream]);
}

void launch_kernel() {
  std::lock_guard held(mutex);
  come_after(current_stream, HOST);
  clocks[current_stream][current_stream]++;
  counts.kernels++;
}

void wait_on_host(const char* op) {
  come_after(HOST, current_stream);
  report("sync", op);
}

std::string described(const Access& access) {
  return c10::str(access.op, access.writes ? " writes" : " reads", " on stream ", access.stream);
}

// Two accesses race if they overlap, one writes, and nothing orders them.
void record_access(const Tensor& tensor, bool writes, const char* op) {
  if (!tensor.numel()) return;
  size_t start = tensor.storage_offset() * tensor.itemsize();
  size_t end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  std::string race;
  {
    std::lock_guard held(mutex);
    Access now{start, end, writes, current_stream, clocks[current_stream][current_stream], op};
    auto& accesses = ((Block*)tensor.storage().data_ptr().get_context())->accesses;
    std::erase_if(accesses, [&](const Access& old) {
      bool conflicts = old.start < end && start < old.end && (old.writes || writes);
      if (conflicts && old.tick > clocks[current_stream][old.stream]) race = described(now) + " what " + described(old);
      bool is_finished = old.tick <= clocks[HOST][old.stream];
      bool is_repeated = old.stream == current_stream && old.start == start && old.end == end && old.writes <= writes;
      return is_finished || is_repeated;
    });
    accesses.push_back(now);
  }
  if (!race.empty()) report("race", race.c_str());
}

// ---- Tensors ----

Tensor view_of(c10::Storage storage, c10::DispatchKey key, const Tensor& like) {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return view;
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  auto release = [](void* storage) { delete (c10::Storage*)storage; };
  c10::DataPtr data(tensor.storage().mutable_data(), new c10::Storage(tensor.storage()), release, c10::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), true);
  return view_of(std::move(storage), c10::DispatchKey::CPU, tensor);
}

c10::Storage uploaded(const Tensor& tensor) {
  c10::Storage storage({}, tensor.storage().nbytes(), &device_allocator, true);
  if (storage.nbytes()) memcpy(storage.mutable_data(), tensor.storage().data(), storage.nbytes());
  return storage;
}

c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value.toTensor();
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const auto& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

// ---- Kernels ----

const std::set<std::string> READ_ON_HOST{"aten::_local_scalar_dense", "aten::equal",    "aten::nonzero",
                                         "aten::masked_select",       "aten::_unique2", "aten::unique_consecutive",
                                         "aten::bincount"};
const std::set<std::string> PRODUCTS{"aten::mm", "aten::addmm", "aten::bmm", "aten::convolution", "aten::convolution_backward"};

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// 16-bit products add up in fp32, as on a GPU. Many CPUs would also take a hundred times as long otherwise.
void call_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack, size_t first) {
  const auto& schema = op.schema();
  bool widens = PRODUCTS.count(schema.name());
  auto dtype = widens ? (*stack)[first].toTensor().scalar_type() : at::kFloat;
  if (!c10::isReducedFloatingType(dtype)) return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  c10::impl::ExcludeDispatchKeyGuard no_autograd(c10::autograd_dispatch_keyset);
  Tensor out;
  for (size_t at = first; at < stack->size(); at++)
    (*stack)[at] = map_tensors((*stack)[at], [&](const Tensor& tensor) {
      TORCH_CHECK(tensor.scalar_type() == dtype, schema.name(), " expected ", dtype, " but found ", tensor.scalar_type());
      if (is_written(schema.arguments()[at - first])) out = tensor;
      return tensor.to(at::kFloat);
    });
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (size_t at = first; at < stack->size(); at++)
    (*stack)[at] = map_tensors((*stack)[at], [&](const Tensor& result) {
      return out.defined() ? out.resize_(result.sizes()).copy_(result) : result.to(dtype);
    });
}

// One call of any operator: its arguments go to the host, and its results come back.
struct Call {
  const c10::FunctionSchema& schema;
  const std::string& name = schema.name();
  bool is_copy = name == "aten::copy_";
  bool is_view = name == "aten::resize_" || (!schema.is_mutable() && schema.hasAnyAliasInfo());
  bool uses_host_tensor = false;
  bool indexes_by_mask = false;
  std::optional<c10::Device> device;
  std::vector<std::pair<Tensor, Tensor>> aliases;  // Each argument on the device, and the same on the host.

  Tensor to_host(const Tensor& tensor, const c10::Argument& argument, bool is_index) {
    indexes_by_mask |= is_index && tensor.scalar_type() == at::kBool;
    if (!tensor.is_cuda()) {
      bool is_scalar = !tensor.dim() && !is_written(argument);
      TORCH_CHECK(is_copy || is_index || is_scalar, "Expected all tensors to be on the same device, but ",
                  argument.name(), " of ", name, " is on ", tensor.device(), " and others are on cuda");
      uses_host_tensor |= is_copy || is_index;
      return tensor;
    }
    TORCH_CHECK(is_copy || !device || *device == tensor.device(), "Expected all tensors to be on the same device, but ",
                name, " found ", *device, " and ", tensor.device());
    if (!device) device = tensor.device();
    if (!is_view) record_access(tensor, is_written(argument), name.c_str());
    return aliases.emplace_back(tensor, on_host(tensor)).second;
  }

  // A kernel may resize an argument, as `out=` and `resize_` do.
  void follow_resizing() {
    for (auto& [tensor, alias] : aliases) {
      if (alias.storage().data() != tensor.storage().data()) {
        tensor.storage().set_data_ptr_noswap(uploaded(alias).set_data_ptr({}));
        tensor.storage().set_nbytes(alias.storage().nbytes());
      }
      if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides())
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
    }
  }

  Tensor to_device(const Tensor& result) {
    for (auto& [tensor, alias] : aliases)
      if (result.is_same(alias) && schema.is_mutable()) return tensor;
    for (auto& [tensor, alias] : aliases)
      if (result.is_alias_of(alias)) return view_of(tensor.storage(), c10::DispatchKey::CUDA, result);
    if (is_copy) return result;
    Tensor made = view_of(uploaded(result), c10::DispatchKey::CUDA, result);
    record_access(made, true, name.c_str());
    return made;
  }
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Call call{op.schema()};
  const auto& arguments = op.schema().arguments();
  size_t first = stack->size() - arguments.size();
  bool is_non_blocking = call.is_copy && stack->back().toBool();
  if (!call.is_view) launch_kernel();
  for (size_t at = 0; at < arguments.size(); at++) {
    auto& value = (*stack)[first + at];
    TORCH_CHECK(!value.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    if (value.isDevice()) {
      call.device = value.toDevice();
      value = c10::Device(c10::kCPU);
    }
    bool is_index = value.isOptionalTensorList();
    value = map_tensors(value, [&](const Tensor& tensor) { return call.to_host(tensor, arguments[at], is_index); });
  }
  c10::OptionalDeviceGuard guard(call.device);
  call_cpu_kernel(op, stack, first);
  call.follow_resizing();
  for (size_t at = first; at < stack->size(); at++)
    (*stack)[at] = map_tensors((*stack)[at], [&](const Tensor& result) { return call.to_device(result); });
  if ((call.uses_host_tensor && !is_non_blocking) || call.indexes_by_mask || READ_ON_HOST.count(call.name))
    wait_on_host(call.name.c_str());
}

const c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA);

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<c10::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_allocator, CUDA_KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<c10::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, CUDA_KEYS, c10::dtype_or_default(dtype));
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, c10::IntArrayRef size, c10::IntArrayRef stride) {
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return self;
}

Tensor& set_whole_storage(Tensor& self, c10::Storage storage) {
  int64_t size = storage.nbytes() / self.itemsize();
  return set_storage(self, std::move(storage), 0, {size}, {1});
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", set_whole_storage);
}

// For the kernels and collectives that are written in Python.
TORCH_LIBRARY(simulated_gpu, library) {
  library.def("on_host", [](const Tensor& tensor, bool writes) {
    launch_kernel();
    record_access(tensor, writes, "a collective or attention");
    return on_host(tensor);
  });
}

// ---- What tells torch that it has CUDA ----

struct DeviceGuard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return {c10::kCUDA, (c10::DeviceIndex)current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  c10::Stream getStream(c10::Device device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return MOST_GPUS; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) { c10::SetAllocator(kCUDA, &device_allocator); }
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return MOST_GPUS; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard held(mutex);
    return pinned_blocks.count(data);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" {
void use_cpu_kernel(const char* name) {
  std::string space(name, strchr(name, ':'));
  auto* library = new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}
// Each returns the number from before. A negative one changes nothing.
int swap_device(int to) { return to < 0 ? current_device : std::exchange(current_device, to); }
int swap_stream(int to) { return to < 0 ? current_stream : std::exchange(current_stream, to); }
}
