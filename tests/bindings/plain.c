/* A host in ISO C: plain LIBRARY [ROOT]. It prints the threads, and then the sum of two vectors.
 * With ROOT, the library finds the files of its control group under that folder. */
#include <tensorsmith.h>

static const char* root;

extern int openat(int folder, const char* path, int flags, ...);

int open(const char* path, int flags, ...) {
  enum { CURRENT_FOLDER = -100 };
  char moved[4096];
  bool is_moved = root && strstr(path, "cgroup");
  snprintf(moved, sizeof moved, "%s%s", is_moved ? root : "", path);
  return openat(CURRENT_FOLDER, moved, flags);
}

static int report(const TSError* error) {
  fprintf(stderr, "%s: %s\n", error->kind, error->message);
  return 1;
}

int main(int argc, char** argv) {
  TSLoaded loaded;
  TSError error;
  TSInstance* instance;
  if (ts_open(argv[1], &loaded, &error)) return report(&error);
  root = argc > 2 ? argv[2] : NULL;
  const TSLibrary* library = loaded.library;
  if (library->create(NULL, &instance)) return report(library->last_error());

  float x[] = {3, 4}, sum[2];
  const int64_t shape[] = {2};
  TSTensor input = {x, {TS_CPU, 0}, 1, {TS_FLOAT, 32, 1}, shape, NULL, 0}, output = input;
  output.data = sum;
  TSValue arguments[] = {{TS_TAG_TENSOR, TS_READ_ONLY, {.pointer = &input}},
                         {TS_TAG_TENSOR, TS_READ_ONLY, {.pointer = &input}},
                         {TS_TAG_TENSOR, 0, {.pointer = &output}}};
  if (library->call(instance, library->find("add"), arguments, 3, NULL)) {
    return report(library->last_error());
  }
  printf("%d %g %g\n", library->threads(instance), sum[0], sum[1]);
  library->destroy(instance);
  ts_close(&loaded);
  return 0;
}
