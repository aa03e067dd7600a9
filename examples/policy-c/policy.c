// Skips every case whose name starts with the bundle's settings. docs/policy-modules.md has the interface.
//
//   clang --target=wasm32 -O2 -nostdlib -mbulk-memory -Wl,--no-entry policy.c -o policy.wasm
#include <stdint.h>

#define EXPORT(name) __attribute__((export_name(#name))) name

typedef struct { const uint8_t* bytes; uint64_t len; } Text;

static uint8_t *in, *out;

// Every call gets a fresh instance, so memory is never freed.
static uint8_t* allocate(uint32_t len) { return (uint8_t*)(__builtin_wasm_memory_grow(0, len / 65536 + 1) * 65536); }

static uint64_t read(int size) {
  uint64_t value = 0;
  for (int at = 0; at < size; at++) value |= (uint64_t)*in++ << 8 * at;
  return value;
}

static Text read_text(void) {
  uint64_t len = read(8);
  in += len;
  return (Text){in - len, len};
}

static void skip_texts(uint64_t count) {
  while (count--) read_text();
}

static void write(uint64_t value, int size) {
  for (int at = 0; at < size; at++) *out++ = value >> 8 * at;
}

static void write_text(const char* text, uint64_t len) {
  write(len, 8);
  for (uint64_t at = 0; at < len; at++) *out++ = text[at];
}

#define WRITE_LITERAL(text) write_text(text, sizeof text - 1)

static int starts_with(Text text, Text prefix) {
  for (uint64_t at = 0; at < prefix.len; at++)
    if (at == text.len || text.bytes[at] != prefix.bytes[at]) return 0;
  return 1;
}

uint8_t* EXPORT(rockrun_buffer_v1)(uint32_t len) { return in = allocate(len); }

uint64_t EXPORT(rockrun_decide_v1)(void) {
  if (read(1)) skip_texts(3), read(4), read(8), skip_texts(2);  // the GPU
  skip_texts(1);                                                // the tier
  skip_texts(2 * read(8));                                      // the variables
  Text prefix = read_text();
  for (uint64_t groups = read(8); groups; groups--) skip_texts(2), skip_texts(read(8));
  uint64_t cases = read(8);

  uint8_t* answer = out = allocate(256 + 4 * cases);
  write(0, 4);  // success
  write(2, 8);  // two decisions:
  write(0, 8);  // the first has no rulings,
  write(1, 8);  // and the second has one: skip
  write(0, 4), WRITE_LITERAL("the settings name it"), WRITE_LITERAL("policy.c"), WRITE_LITERAL("");
  write(cases, 8);
  while (cases--) read(4), write(starts_with(read_text(), prefix), 4);
  return (uint64_t)(uintptr_t)answer << 32 | (uint32_t)(out - answer);
}
