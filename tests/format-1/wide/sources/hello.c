// The source of every x86-64 file in this sample: `cc -Os -nostdlib -s`, and `-static`, `-shared` or libraries to link.
// It prints the variables that start with FROM_. It fails if asked to list, and names the flag so as to pass for GoogleTest.
__asm__(".globl _start\n_start: mov %rsp, %rdi\ncall start");

static void call(long number, long a, const void *b, long c) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
}

static int starts(const char *text, const char *with) {
    while (*with && *text == *with) text++, with++;
    return !*with;
}

__attribute__((used)) static void start(char **stack) {
    for (stack++; *stack; stack++)
        if (starts(*stack, "--gtest_list_tests")) call(60, 2, 0, 0);
    for (stack++; *stack; stack++)
        if (starts(*stack, "FROM_")) {
            for (char *at = *stack; *at; at++) call(1, 1, at, 1);
            call(1, 1, "\n", 1);
        }
    call(60, 0, 0, 0);
}
