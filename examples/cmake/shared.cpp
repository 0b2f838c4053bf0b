#include <squares.h>

#include <cstdio>

int main() {
  squares_kernel kernel;
  if (squares_find("square_256", -1, &kernel) != SQUARES_OK) {
    std::puts(squares_last_error());
    return 1;
  }
  std::printf("square_256 runs as %s\n", kernel.arch);
}
