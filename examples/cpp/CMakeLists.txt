# cmake -S examples/cpp -B example -DCMAKE_PREFIX_PATH=PREFIX && cmake --build example
cmake_minimum_required(VERSION 3.25)
project(weightpulse_example LANGUAGES CXX)

find_package(weightpulse 0.1 REQUIRED)
add_executable(follow follow.cc)
target_link_libraries(follow PRIVATE weightpulse::weightpulse)
