/* Just enough of Linux to run an export's `check`, linked statically, with one thread.
 *
 * From sector 32 on, the disk has a sector with three sizes, and then those three files in whole
 * sectors: the program, weights.bin and samples.bin. Output goes to Bochs's port 0xE9.
 */
#include <elf.h>
#include <errno.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SECTOR = 512, FIRST_SECTOR = 32, PAGE = 4096 };
enum { PROGRAM = 2, WEIGHTS, SAMPLES }; /* as file descriptors */

static struct {
    char *data;
    long size, position;
} files[SAMPLES + 1];
static char *program_break = (char *)0x2000000, *unused_memory = (char *)0x8000000;

static void put(uint16_t port, uint8_t byte) {
    __asm__ volatile("out %0, %1" ::"a"(byte), "d"(port));
}

static uint8_t get(uint16_t port) {
    uint8_t byte;
    __asm__ volatile("in %1, %0" : "=a"(byte) : "d"(port));
    return byte;
}

static void send(uint16_t port, const char *text) {
    while (*text) put(port, (uint8_t)*text++);
}

static void copy(void *target, const void *source, long size) {
    __asm__ volatile("rep movsb" : "+D"(target), "+S"(source), "+c"(size)::"memory");
}

/* Memory is never given back, so it is always zero. */
static char *allocate(long size) {
    char *start = unused_memory;
    unused_memory += (size + PAGE - 1) & -PAGE;
    return start;
}

/* The next sectors of the first ATA disk. */
static char *read_disk(long size) {
    static long sector = FIRST_SECTOR;
    char *start = allocate(size);
    for (char *at = start; at < start + size; sector++) {
        put(0x1F2, 1);
        for (int n = 0; n < 4; n++) put(0x1F3 + n, (uint8_t)((sector | 0xE0L << 24) >> 8 * n));
        put(0x1F7, 0x20);
        while ((get(0x1F7) & 0x88) != 0x08) {
        }
        long words = SECTOR / 2;
        __asm__ volatile("rep insw" : "+D"(at), "+c"(words) : "d"(0x1F0) : "memory");
    }
    return start;
}

void start_program(void) {
    const long *sizes = (const long *)read_disk(SECTOR);
    for (int n = PROGRAM; n <= SAMPLES; n++) files[n].data = read_disk(files[n].size = *sizes++);

    const Elf64_Ehdr *header = (const Elf64_Ehdr *)files[PROGRAM].data;
    const Elf64_Phdr *segments = (const Elf64_Phdr *)(files[PROGRAM].data + header->e_phoff);
    for (const Elf64_Phdr *x = segments; x < segments + header->e_phnum; x++)
        if (x->p_type == PT_LOAD)
            copy((void *)x->p_vaddr, (char *)header + x->p_offset, x->p_filesz);

    /* argc, the arguments, the environment and the auxiliary vector */
    const long start[] = {3,
                          (long)"check",
                          (long)"weights.bin",
                          (long)"samples.bin",
                          0,
                          0,
                          AT_PHDR,
                          (long)segments,
                          AT_PHNUM,
                          header->e_phnum,
                          AT_PAGESZ,
                          PAGE,
                          AT_RANDOM,
                          (long)header,
                          AT_NULL,
                          0};
    char *stack = allocate(1 << 23) + (1 << 23) - PAGE;
    copy(stack, start, sizeof start);
    __asm__ volatile("mov %0, %%rsp; jmp *%1" ::"r"(stack), "r"(header->e_entry), "d"(0)
                     : "memory");
}

static long describe(long file, struct stat *facts) {
    if (file < WEIGHTS) return -EBADF;
    *facts = (struct stat){.st_mode = S_IFREG, .st_size = files[file].size, .st_blksize = PAGE};
    return 0;
}

long system_call(long number, const long *arguments) {
    long a = arguments[0], b = arguments[1], c = arguments[2];
    switch (number) {
    case SYS_openat: return *(char *)b == 'w' ? WEIGHTS : *(char *)b == 's' ? SAMPLES : -ENOENT;
    case SYS_fstat: return describe(a, (struct stat *)b);
    case SYS_newfstatat: return describe(a, (struct stat *)c);
    case SYS_lseek:
        return files[a].position = b + (c == SEEK_END   ? files[a].size
                                        : c == SEEK_CUR ? files[a].position
                                                        : 0);
    case SYS_read:
        if (c > files[a].size - files[a].position) c = files[a].size - files[a].position;
        copy((void *)b, files[a].data + files[a].position, c);
        files[a].position += c;
        return c;
    case SYS_write:
        for (long n = 0; n < c; n++) put(0xE9, ((uint8_t *)b)[n]);
        return c;
    case SYS_mmap:
        return (long)(arguments[3] & MAP_ANONYMOUS ? allocate(b) : files[arguments[4]].data);
    case SYS_brk: /* Its first few pages hold thread-local storage. Then malloc turns to mmap. */
        if (a > (long)program_break && a < 0x2010000) program_break = (char *)a;
        return (long)program_break;
    case SYS_arch_prctl: /* sets FS, for thread-local storage */
        __asm__ volatile("wrmsr" ::"c"(0xC0000100), "a"((uint32_t)b), "d"((uint32_t)(b >> 32)));
        return 0;
    case SYS_sched_getaffinity: *(long *)c = 1; return sizeof(long);
    case SYS_close:
    case SYS_futex:
    case SYS_mprotect:
    case SYS_munmap: return 0;
    case SYS_tgkill: /* from abort */
    case SYS_exit_group: send(0x8900, "Shutdown"); return 0;
    default: return -ENOSYS;
    }
}
