# python export_nine_outputs.py && cmake -B build && cmake --build build && build/nine_outputs nine/weights.bin
cmake_minimum_required(VERSION 3.16)
project(nine_outputs C CXX)

add_subdirectory(nine)
add_executable(nine_outputs nine_outputs.cpp)
target_compile_features(nine_outputs PRIVATE cxx_std_20)
target_link_libraries(nine_outputs PRIVATE tempra_model_nine_static)
