/* A stand-in for NVIDIA's libnvidia-ml.so.1, with two GPUs, of which the first is busy.
   To make a GPU report an Xid, write "GPU XID RECOVERY_ACTION" to the file $XID_FILE. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, TIMEOUT = 10 };
typedef unsigned long long u64;
typedef struct { unsigned index, recovery_action; } Gpu;
typedef struct { Gpu *device; u64 type, data; unsigned instance, compute_instance; } Event;
typedef struct { unsigned id, scope; u64 time, latency; unsigned type, status; u64 value; } Field;
static Gpu gpus[] = {{0}, {1}};

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { *gpu = &gpus[index]; return OK; }
int nvmlDeviceGetUUID(Gpu *gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%uab", gpu->index);
    return OK;
}
int nvmlDeviceGetUtilizationRates(Gpu *gpu, unsigned rates[2]) {
    rates[0] = gpu->index ? 0 : 80;
    return OK;
}
int nvmlDeviceGetMemoryInfo(Gpu *gpu, u64 total_free_used[3]) {
    total_free_used[2] = gpu->index ? 0 : 3ULL << 30;
    return OK;
}
int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *milliwatts) { *milliwatts = 250000; return OK; }
int nvmlDeviceGetClockInfo(Gpu *gpu, int kind, unsigned *mhz) { *mhz = 1400; return OK; }
int nvmlDeviceGetMaxClockInfo(Gpu *gpu, int kind, unsigned *mhz) { return NOT_SUPPORTED; }
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu *gpu, u64 *bits) { *bits = 0; return OK; }
int nvmlDeviceGetFieldValues(Gpu *gpu, int count, Field *field) {
    field->status = field->id == 230 ? OK : NOT_SUPPORTED;
    field->value = gpu->recovery_action;
    return OK;
}
int nvmlEventSetCreate(void **set) { *set = gpus; return OK; }
int nvmlDeviceRegisterEvents(Gpu *gpu, u64 types, void *set) { return OK; }
int nvmlEventSetWait_v2(void *set, Event *event, unsigned milliseconds) {
    for (unsigned waited = 0, index, action; waited < milliseconds; waited += 10, usleep(10000)) {
        FILE *file = fopen(getenv("XID_FILE"), "r");
        int fields = file ? fscanf(file, "%u %llu %u", &index, &event->data, &action) : 0;
        if (file) fclose(file);
        if (fields == 3) {
            unlink(getenv("XID_FILE"));
            event->device = &gpus[index];
            gpus[index].recovery_action = action;
            return OK;
        }
    }
    return TIMEOUT;
}
