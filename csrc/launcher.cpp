// The `Launcher` of runtime/launcher.py, as functions of CPython's own kind. It reads the tuples of
// runtime/plan.py and runtime/driver.py as they are.
//
// Python pays for each fact that it asks of a tensor. DLPack's exchange interface gives them all
// in one call, and unlike torch's C++ interface it is stable, and compiles in a second.
#include <Python.h>

#include <ATen/dlpack.h>

namespace {

constexpr int MOST_WORDS = 4096, MOST_TENSORS = 256, MOST_BYTES = 4096, MOST_PARAMETERS = 64;

// CUlaunchConfig.
struct Config {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};

struct Driver {
  int (*launch)(const Config*, void* function, void** parameters, void** extra);
  int (*encode)(void* map, int element, unsigned rank, void* address, const uint64_t* sizes,
                const uint64_t* strides, const unsigned* box, const unsigned* steps,
                int interleave, int swizzle, int promotion, int fill);
  int (*current_context)(void**);
  int (*push_context)(void*);
  int (*pop_context)(void**);
} driver;

// They live as long as the process does.
DLPackDLTensorFromPyObjectNoSync view_of;
PyObject *tensor_type, *dtype_type, *launch_type, *checked, *plain_dispatch;
PyObject *requires_grad, *dispatch, *loaded;  // names

struct Owned {
  PyObject* object;
  ~Owned() { Py_XDECREF(object); }
  operator PyObject*() const { return object; }
};

struct Tuple {
  PyObject* object;
  int size() const { return PyTuple_GET_SIZE(object); }
  Tuple operator[](int i) const { return {PyTuple_GET_ITEM(object, i)}; }
  int64_t number() const { return PyLong_AsLongLong(object); }
  unsigned count() const { return number(); }
  void* pointer() const { return PyLong_AsVoidPtr(object); }
};

int64_t address_of(const DLTensor& view) { return intptr_t(view.data) + view.byte_offset; }

// Every value starts with its type, and every sequence with its length, so that no two calls give
// the same words. Each `bool` says whether the value could be described.
struct Description {
  int64_t words[MOST_WORDS], addresses[MOST_TENSORS];
  PyObject* tensors[MOST_TENSORS];
  int word_count = 0, tensor_count = 0;

  bool put(const void* bytes, Py_ssize_t size) {
    const Py_ssize_t count = (size + 7) / 8;
    if (count > MOST_WORDS - word_count) return false;
    if (!count) return true;
    words[word_count + count - 1] = 0;
    memcpy(words + word_count, bytes, size);
    word_count += count;
    return true;
  }

  template <class Value>
  bool put(Value value) {
    return put(&value, sizeof value);
  }

  bool tensor(PyObject* object) {
    DLTensor view;
    if (tensor_count == MOST_TENSORS || view_of(object, &view)) return false;
    tensors[tensor_count] = object;
    addresses[tensor_count++] = address_of(view);
    const Owned flag{PyObject_GetAttr(object, requires_grad)};
    const struct {
      DLDataType dtype;
      uint8_t ndim, misalignment;
      uint16_t requires_grad;
    } facts{view.dtype, uint8_t(view.ndim), uint8_t(addresses[tensor_count - 1] % 16),
            flag == Py_True};
    bool ok = flag && put(view.device) && put(facts);
    for (int i = 0; ok && i < view.ndim; ++i) ok = put(view.shape[i]) && put(view.strides[i]);
    return ok;
  }

  bool sequence(PyObject* const* items, Py_ssize_t count) {
    bool ok = put(count);
    for (Py_ssize_t i = 0; ok && i < count; ++i) ok = value(items[i]);
    return ok;
  }

  bool dict(PyObject* object) {
    PyObject *key, *item;
    bool ok = put(PyDict_GET_SIZE(object));
    for (Py_ssize_t at = 0; ok && PyDict_Next(object, &at, &key, &item);)
      ok = value(key) && value(item);
    return ok;
  }

  bool text(PyObject* object) {
    Py_ssize_t size;
    const char* bytes = PyUnicode_AsUTF8AndSize(object, &size);
    return bytes && put(size) && put(bytes, size);
  }

  bool integer(PyObject* object) {
    int overflow;
    return put(PyLong_AsLongLongAndOverflow(object, &overflow)) && !overflow;
  }

  bool value(PyObject* object) {
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    if (!put(type)) return false;
    if (object == Py_None) return true;
    if (type == tensor_type) return tensor(object);
    if (PyTuple_Check(object) || PyList_Check(object))
      return sequence(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object));
    if (PyUnicode_Check(object)) return text(object);
    if (PyLong_Check(object)) return integer(object);
    if (PyDict_Check(object)) return dict(object);
    if (type == dtype_type) return put(object);
    if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type)))
      return Owned{PyObject_GetAttr(type, dispatch)} == plain_dispatch && tensor(object);
    return PyFloat_Check(object) && put(PyFloat_AS_DOUBLE(object));
  }

  PyObject* key(PyObject* const* values, Py_ssize_t count) {
    if (sequence(values, count)) return PyBytes_FromStringAndSize((char*)words, 8 * word_count);
    PyErr_Clear();
    Py_RETURN_NONE;
  }
};

PyObject* signature(PyObject*, PyObject* const* values, Py_ssize_t count) {
  Description call;
  return call.key(values, count);
}

// The fields of `Plan`, `Launch` and `Loaded`.
enum { STEPS, HOMES, APART, STREAM, RESULT };
enum { KERNEL, GRID, ARGUMENTS, POINTERS, MAPS };
enum { FUNCTION, CONTEXT, GPU, THREADS, SHARED_BYTES, ATTRIBUTES, ATTRIBUTE_COUNT, STARTS };

// The map takes the place of its matrix's address.
int encode(Tuple boxes, char* packed) {
  char* map = packed + boxes[0].number();
  const uint64_t sizes[] = {boxes[1].count(), boxes[2].count()}, stride = boxes[3].number();
  const unsigned box[] = {boxes[4].count(), boxes[5].count()}, steps[] = {1, 1};
  void* address;
  memcpy(&address, map, sizeof address);
  return driver.encode(map, boxes[6].count(), 2, address, sizes, &stride, box, steps,
                       boxes[7].count(), boxes[8].count(), boxes[9].count(), boxes[10].count());
}

// The driver's status.
int start(Tuple kernel, Tuple step, void* stream, char* packed) {
  void *parameters[MOST_PARAMETERS], *function = kernel[FUNCTION].pointer();
  for (int i = 0; i < kernel[STARTS].size(); ++i)
    parameters[i] = packed + kernel[STARTS][i].number();
  const Config config{{step[GRID][0].count(), step[GRID][1].count(), 1},
                      {kernel[THREADS].count(), 1, 1},
                      kernel[SHARED_BYTES].count(),
                      stream,
                      kernel[ATTRIBUTES].pointer(),
                      kernel[ATTRIBUTE_COUNT].count()};
  // This thread may have another GPU's context. With none yet, it is on GPU 0 and needs that.
  void *context = kernel[CONTEXT].pointer(), *current = nullptr;
  int status = driver.current_context(&current);
  if (status || (current != context && (status = driver.push_context(context)))) return status;
  for (int i = 0; !status && i < step[MAPS].size(); ++i) status = encode(step[MAPS][i], packed);
  Py_BEGIN_ALLOW_THREADS;  // a launch waits while the GPU's queue is full
  if (!status) status = driver.launch(&config, function, parameters, nullptr);
  Py_END_ALLOW_THREADS;
  if (current != context && (current || kernel[GPU].number())) driver.pop_context(&context);
  return status;
}

// One run of a plan. Each `bool` is false if an exception is set.
struct Run {
  Tuple plan;
  PyObject* slots;
  const int64_t* addresses = nullptr;  // of the first slots, if they are at hand
  int known = 0;

  bool add_address(char* field, Tuple home) const {
    const int slot = home[0].count();
    DLTensor view;
    if (slot >= known && view_of(PyList_GET_ITEM(slots, slot), &view)) return false;
    int64_t address;
    memcpy(&address, field, sizeof address);
    address += (slot < known ? addresses[slot] : address_of(view)) + home[1].number();
    memcpy(field, &address, sizeof address);
    return true;
  }

  bool launch(Tuple step) const {
    const Owned kernel{PyObject_GetAttr(step[KERNEL].object, loaded)};
    const Owned stream{kernel ? PyObject_CallNoArgs(plan[STREAM].object) : nullptr};
    if (!stream) return false;
    alignas(64) char packed[MOST_BYTES];
    const Py_ssize_t size = PyBytes_GET_SIZE(step[ARGUMENTS].object);
    if (size > MOST_BYTES || Tuple{kernel}[STARTS].size() > MOST_PARAMETERS)
      return PyErr_Format(PyExc_ValueError, "a kernel has too many arguments");
    memcpy(packed, PyBytes_AS_STRING(step[ARGUMENTS].object), size);
    const Tuple pointers = step[POINTERS];
    for (int i = 0; i < pointers.size(); i += 2)
      if (!add_address(packed + pointers[i].number(), plan[HOMES][pointers[i + 1].count()]))
        return false;
    const int status = start({kernel}, step, PyLong_AsVoidPtr(stream), packed);
    return !status || Owned{PyObject_CallFunction(checked, "i", status)};
  }

  PyObject* result() const {
    while (PyList_GET_SIZE(slots) < plan[HOMES].size())
      if (PyList_Append(slots, Py_None)) return nullptr;
    for (int i = 0; i < plan[STEPS].size(); ++i) {
      const Tuple step = plan[STEPS][i];
      const bool is_launch = reinterpret_cast<PyObject*>(Py_TYPE(step.object)) == launch_type;
      if (is_launch ? !launch(step) : !Owned{PyObject_CallOneArg(step.object, slots)})
        return nullptr;
    }
    return PyObject_CallOneArg(plan[RESULT].object, slots);
  }
};

PyObject* run(PyObject*, PyObject* const* given, Py_ssize_t) {
  return Run{{given[0]}, given[1]}.result();
}

PyObject* repeat(PyObject*, PyObject* const* given, Py_ssize_t count) {
  Description call;
  const Owned key{call.key(given + 1, count - 1)};
  if (!key) return nullptr;
  const Owned plan{Py_XNewRef(PyDict_GetItem(given[0], key))};  // another thread may drop it
  if (!plan) Py_RETURN_NONE;
  for (int i = 0; i < Tuple{plan}[APART].size(); ++i) {
    const Tuple pair = Tuple{plan}[APART][i];
    const int64_t distance = call.addresses[pair[1].count()] - call.addresses[pair[0].count()];
    if (pair[2].number() < distance && distance < pair[3].number()) Py_RETURN_NONE;
  }
  const Owned slots{PyList_New(Tuple{plan}[HOMES].size())};
  if (!slots) return nullptr;
  for (int i = 0; i < PyList_GET_SIZE(slots.object); ++i)
    PyList_SET_ITEM(slots.object, i, Py_NewRef(i < call.tensor_count ? call.tensors[i] : Py_None));
  return Run{{plan}, slots, call.addresses, call.tensor_count}.result();
}

PyMethodDef methods[] = {
    {"signature", reinterpret_cast<PyCFunction>(signature), METH_FASTCALL},
    {"run", reinterpret_cast<PyCFunction>(run), METH_FASTCALL},
    {"repeat", reinterpret_cast<PyCFunction>(repeat), METH_FASTCALL},
};

}  // namespace

// Takes the capsule `Tensor.__dlpack_c_exchange_api__`, three types, the function that raises the
// driver's errors, and the driver's own. Returns the three methods.
extern "C" PyObject* functions(PyObject* capsule, PyObject* tensor, PyObject* dtype,
                               PyObject* launch, PyObject* check, const char* table) {
  auto* api = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!api) return nullptr;
  if (api->header.version.major != DLPACK_MAJOR_VERSION || !api->dltensor_from_py_object_no_sync)
    return PyErr_Format(PyExc_ValueError, "it lacks DLPack %d's views", DLPACK_MAJOR_VERSION);
  view_of = api->dltensor_from_py_object_no_sync;
  tensor_type = tensor, dtype_type = dtype, launch_type = launch, checked = check;
  memcpy(&driver, table, sizeof driver);
  if (!(requires_grad = PyUnicode_InternFromString("requires_grad")) ||
      !(loaded = PyUnicode_InternFromString("loaded")) ||
      !(dispatch = PyUnicode_InternFromString("__torch_dispatch__")) ||
      !(plain_dispatch = PyObject_GetAttr(tensor, dispatch)))
    return nullptr;
  return Py_BuildValue("NNN", PyCFunction_New(methods, nullptr),
                       PyCFunction_New(methods + 1, nullptr), PyCFunction_New(methods + 2, nullptr));
}
