/* The cores in the process's affinity mask, or fewer if a control group has a quota. */
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "host.h"

/* How many numbers the file begins with, up to two. */
static int read_numbers(const char *folder, const char *name, long *first, long *second) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int count = fscanf(file, "%ld %ld", first, second);
    fclose(file);
    return count;
}

/* The group's own quota and those of the groups above it all count. No quota reads "max" or -1. */
static long within_quotas(long cores, const char *mount, const char *group) {
    char folder[PATH_MAX + 32];
    snprintf(folder, sizeof folder, "%s%s", mount, group);
    for (; strlen(folder) >= strlen(mount); *strrchr(folder, '/') = '\0') {
        long quota, period, unused;
        bool is_read = read_numbers(folder, "cpu.max", &quota, &period) == 2 ||
                       (read_numbers(folder, "cpu.cfs_quota_us", &quota, &unused) == 1 &&
                        read_numbers(folder, "cpu.cfs_period_us", &period, &unused) == 1);
        if (is_read && quota > 0 && period > 0 && (quota + period - 1) / period < cores)
            cores = (quota + period - 1) / period;
    }
    return cores;
}

int32_t tempra_usable_cores(void) {
    cpu_set_t allowed;
    bool has_mask = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
    long cores = has_mask ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);

    FILE *groups = fopen("/proc/self/cgroup", "re");
    char line[PATH_MAX];
    while (groups && fgets(line, sizeof line, groups)) { /* such as "3:cpu,cpuacct:/group" */
        line[strcspn(line, "\n")] = '\0';
        const char *group = strchr(line, '/');
        if (group && strstr(line, "::/")) cores = within_quotas(cores, "/sys/fs/cgroup", group);
        else if (group && (strstr(line, "cpu:/") || strstr(line, "cpu,")))
            cores = within_quotas(cores, "/sys/fs/cgroup/cpu", group);
    }
    if (groups) fclose(groups);
    return cores > 1 ? (int32_t)cores : 1;
}
