#include <squares_instances.h>

#include <cstdio>

int main() { std::printf("square_256 returned %d\n", squares_square_256(nullptr, 0)); }
