/* A stand-in for libcuda.so.1 and libnvidia-ml.so.1. It describes GPUs, and can't compute.
   STAND_IN is "<GPUs> <CUDA version, as 12040> <compute capability, as 86>". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NOT_STARTED = 3, NO_DEVICE = 100 };
static int started, count, visible[8], active[8];

static int setting(int at) {
  int values[3];
  sscanf(getenv("STAND_IN"), "%d %d %d", values, values + 1, values + 2);
  return values[at];
}

int cuInit(unsigned flags) {
  const char *named = getenv("CUDA_VISIBLE_DEVICES");
  if (!started && named) {
    for (; *named; named++)
      if (*named != ',') visible[count++] = *named - '0';
  } else if (!started) {
    for (; count < setting(0); count++) visible[count] = count;
  }
  started = 1;
  return count ? 0 : NO_DEVICE;
}

int cuDriverGetVersion(int *version) { return *version = setting(1), 0; }
int cuDeviceGetCount(int *found) { return *found = count, started ? 0 : NOT_STARTED; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Stand-in"), 0; }
int cuDeviceGetUuid(char *uuid, int device) { return memset(uuid, 'A' + visible[device], 16), 0; }

int cuDeviceGetAttribute(int *value, int which, int device) {
  return *value = which == 75 ? setting(2) / 10 : setting(2) % 10, 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) { return active[device] = 1, 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
  return *is_active = active[device], 0;
}

/* torch counts GPUs with these, so it counts some that it can't use. */
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(int *found) { return *found = setting(0), 0; }
