/* Stands in for libnvidia-ml.so.1, with one GPU. Its use in percent is the number in the file $STAND_IN_USE. */
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };

static int the_device;

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 1;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    *device = &the_device;
    return index == 0 ? SUCCESS : INVALID_ARGUMENT;
}

/* Without a number in the file it does not say, as under MIG. */
int nvmlDeviceGetUtilizationRates(void *device, unsigned rates[2]) {
    if (device != &the_device) return INVALID_ARGUMENT;
    FILE *file = fopen(getenv("STAND_IN_USE"), "r");
    if (!file) return NOT_SUPPORTED;
    int found = fscanf(file, "%u", &rates[0]);
    fclose(file);
    rates[1] = 0;
    return found == 1 ? SUCCESS : NOT_SUPPORTED;
}
