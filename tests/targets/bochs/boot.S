/* The boot sector, which loads the monitor and enters it in 64-bit mode with AVX-512 turned on,
 * and the entry for system calls. Everything runs in ring 0, with the first GiB mapped as it is. */
    .section .boot, "ax"
    .code16
    .globl boot
boot:
    cli
    xor %ax, %ax
    mov %ax, %ds
    mov %ax, %ss
    mov $0x7000, %sp
    mov $0x42, %ah              /* The BIOS reads the sectors after this one. */
    mov $rest_of_monitor, %si
    int $0x13
    in $0x92, %al               /* Open the A20 gate. */
    or $2, %al
    out %al, $0x92

    movl $0x2003, 0x1000        /* Page tables, in memory that is still zero: 512 pages of 2 MiB. */
    movl $0x3003, 0x2000
    mov $0x3000, %di
    mov $0x83, %eax
1:  mov %eax, (%di)
    add $0x200000, %eax
    add $8, %di
    cmp $0x4000, %di
    jne 1b
    mov $0x1000, %eax
    mov %eax, %cr3
    mov $0x40620, %eax          /* PAE, OSFXSR, OSXMMEXCPT and OSXSAVE */
    mov %eax, %cr4
    mov $0xC0000080, %ecx       /* EFER: long mode, and the syscall instruction */
    rdmsr
    or $0x101, %eax
    wrmsr
    lgdt descriptor_table
    mov $0x80000033, %eax       /* paging and protection, with the FPU present */
    mov %eax, %cr0
    ljmp $8, $long_mode

    .code64
long_mode:
    mov $0x80000, %esp
    xor %ecx, %ecx              /* XCR0: the x87, SSE, AVX and AVX-512 registers */
    xor %edx, %edx
    mov $0xE7, %eax
    xsetbv
    mov $0xC0000082, %ecx       /* LSTAR */
    mov $syscall_entry, %eax
    wrmsr
    mov $0xC0000081, %ecx       /* STAR: our one code segment */
    xor %eax, %eax
    mov $8, %edx
    wrmsr
    call start_program

    .balign 8
descriptors:
    .quad 0, 0x00AF9A000000FFFF, 0x00CF92000000FFFF
descriptor_table:
    .word 23
    .long descriptors
rest_of_monitor:
    .word 16, 31, 0x7E00, 0
    .quad 1
    .org 510
    .word 0xAA55

    .text
syscall_entry:                  /* system_call(number, arguments), below the caller's red zone */
    lea -128(%rsp), %rsp
    .irp register, rcx, r11, r9, r8, r10, rdx, rsi, rdi
    push %\register
    .endr
    mov %rax, %rdi
    mov %rsp, %rsi
    call system_call
    .irp register, rdi, rsi, rdx, r10, r8, r9, r11, rcx
    pop %\register
    .endr
    lea 128(%rsp), %rsp
    jmp *%rcx
