OUTPUT_FORMAT(binary)
SECTIONS {
    . = 0x7C00;
    .image : { *(.boot) *(.text*) *(.rodata*) *(.data*) *(.bss*) }
    /DISCARD/ : { *(*) }
}
