// Stands in for XLA under qemu: loads the kernels' library, and makes the calls that it reads from
// its standard input. emulator.py writes them, as 64-bit numbers and as bytes after their count.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "xla/ffi/api/c_api.h"

namespace {

constexpr int kMost = 32;  // operands, results, attributes or axes
enum Request { kHandler, kNumber, kText };

void receive(void* to, size_t size) {
  if (fread(to, 1, size, stdin) != size) exit(0);
}

int64_t number() {
  int64_t value;
  receive(&value, sizeof value);
  return value;
}

void send(const void* from, int64_t size) {
  fwrite(&size, sizeof size, 1, stdout);
  fwrite(from, 1, size, stdout);
}

struct Bytes {
  char* data = nullptr;
  size_t size = 0;

  char* read() {
    free(data);
    size = number();
    data = static_cast<char*>(aligned_alloc(64, (size / 64 + 1) * 64));
    receive(data, size);
    data[size] = 0;
    return data;
  }
};

struct Buffers {
  Bytes bytes[kMost];
  int64_t dims[kMost][kMost];
  XLA_FFI_Buffer buffers[kMost];
  void* pointers[kMost];

  int64_t read() {
    const int64_t count = number();
    for (int i = 0; i < count; ++i) {
      const auto dtype = static_cast<XLA_FFI_DataType>(number());
      const int64_t rank = number();
      receive(dims[i], rank * sizeof(int64_t));
      buffers[i] = {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, dtype, bytes[i].read(), rank, dims[i]};
      pointers[i] = buffers + i;
    }
    return count;
  }
};

// Answers with the error's message, which is empty if there is none, and then the results.
void call(XLA_FFI_Handler* handler) {
  static Buffers args, rets, attrs;
  static Bytes names[kMost];
  XLA_FFI_ArgType arg_types[kMost];
  XLA_FFI_RetType ret_types[kMost];
  XLA_FFI_AttrType attr_types[kMost];
  XLA_FFI_ByteSpan spans[kMost], *span_pointers[kMost];
  XLA_FFI_Scalar scalars[kMost];
  for (int i = 0; i < kMost; ++i) {
    arg_types[i] = XLA_FFI_ArgType_BUFFER;
    ret_types[i] = XLA_FFI_RetType_BUFFER;
    attr_types[i] = XLA_FFI_AttrType_SCALAR;
  }

  XLA_FFI_Api api{};
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* error) {
    return reinterpret_cast<XLA_FFI_Error*>(strdup(error->message));
  };
  XLA_FFI_CallFrame frame{};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, args.read(), arg_types, args.pointers};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, rets.read(), ret_types, rets.pointers};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr,       attrs.read(),
                 attr_types,                span_pointers, attrs.pointers};
  for (int i = 0; i < frame.attrs.size; ++i) {
    spans[i] = {names[i].read(), names[i].size};
    scalars[i] = {attrs.buffers[i].dtype, attrs.buffers[i].data};
    span_pointers[i] = spans + i;
    attrs.pointers[i] = scalars + i;
  }

  const char* error = reinterpret_cast<char*>(handler(&frame));
  send(error ? error : "", error ? strlen(error) : 0);
  for (int i = 0; i < frame.rets.size; ++i) send(rets.bytes[i].data, rets.bytes[i].size);
}

void* found(void* handle) {
  if (handle) return handle;
  fprintf(stderr, "%s\n", dlerror());
  exit(1);
}

}  // namespace

int main(int, char** argv) {
  void* library = found(dlopen(argv[1], RTLD_NOW));
  for (Bytes name;; fflush(stdout)) {
    void* function = found(dlsym(library, name.read()));
    const int64_t request = number();
    if (request == kHandler) {
      call(reinterpret_cast<XLA_FFI_Handler*>(function));
    } else if (request == kNumber) {
      const int result = reinterpret_cast<int (*)(int)>(function)(number());
      send(&result, sizeof result);
    } else {
      const char* text = reinterpret_cast<const char* (*)(int)>(function)(number());
      send(text, strlen(text));
    }
  }
}
