# scons arch=sm_90a static && cmake -B out -DCMAKE_PREFIX_PATH=build && cmake --build out
cmake_minimum_required(VERSION 3.18)
project(use_squares CXX)
find_package(squares CONFIG REQUIRED)

# The dispatcher picks the architecture when the program runs.
add_executable(shared shared.cpp)
target_link_libraries(shared squares::squares)

# One architecture's launchers, linked in.
add_executable(static static.cpp)
target_link_libraries(static squares::sm_90a_static)
