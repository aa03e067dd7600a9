// Reads the clock as many times as its argument says.
#include <stdlib.h>
#include <time.h>

int main(int argc, char** argv) {
  struct timespec now;
  for (long left = atol(argv[1]); left > 0; left--) clock_gettime(CLOCK_MONOTONIC, &now);
}
