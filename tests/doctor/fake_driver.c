/* A libcuda.so.1 that only describes itself: FAKE_CUDA, FAKE_INIT and FAKE_CAPABILITY say how. */
#include <stdio.h>
#include <stdlib.h>

static int setting(const char *name, int usual) {
    const char *text = getenv(name);
    return text ? atoi(text) : usual;
}

static int visible_cards(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) return setting("FAKE_CARDS", 2);
    return *list >= '0' && *list <= '9';
}

int cuDriverGetVersion(int *version) { *version = setting("FAKE_CUDA", 12040); return 0; }
int cuInit(unsigned flags) { return setting("FAKE_INIT", visible_cards() ? 0 : 100); }
int cuDeviceGetCount(int *count) { *count = visible_cards(); return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Fake card %d", device);
    return 0;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)12 << 30; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int capability = device == 1 ? setting("FAKE_CAPABILITY", 86) : 86;
    *value = attribute == 75 ? capability / 10 : capability % 10;
    return 0;
}
int cuGetErrorName(int status, const char **name) {
    *name = status == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : NULL;
    return 0;
}
