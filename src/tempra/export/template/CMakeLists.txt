cmake_minimum_required(VERSION 3.16)
project(tempra_model_NAME C)

include(CheckSymbolExists)
include(GNUInstallDirs)
find_package(Threads REQUIRED)

set(is_top_level OFF)
if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(is_top_level ON)
endif()
if(is_top_level AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The programs that suit this compiler's architecture, and the drivers that they need.
check_symbol_exists(__aarch64__ "" TEMPRA_IS_ARM)
set(architecture x86_64)
if(TEMPRA_IS_ARM)
  set(architecture aarch64)
endif()
macro(find_files variable)
  file(GLOB ${variable} CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" ${ARGN})
endmacro()
find_files(cpu_programs generated/${architecture}/*.c)
find_files(cpu_kernels generated/${architecture}/*.o)
find_files(cuda_programs generated/cuda/*.c)
if(NOT cpu_programs AND NOT cuda_programs)
  message(FATAL_ERROR "This export has no target for ${architecture}: see --add-target.")
endif()
set(patterns runtime/*.c runtime/script/*.c runtime/state/*.c)
if(cpu_programs)
  list(APPEND patterns runtime/cpu/*.c)
endif()
if(cuda_programs)
  list(APPEND patterns runtime/cuda/*.c)
endif()
find_files(runtime ${patterns})

# The generated code runs once for each new shape, so it is compiled to be small.
set_source_files_properties(${cpu_programs} ${cuda_programs} PROPERTIES COMPILE_OPTIONS -O1)
add_library(tempra_model_NAME_objects OBJECT
            ${runtime} generated/model.c ${cpu_programs} ${cuda_programs})
set_target_properties(tempra_model_NAME_objects PROPERTIES
                      C_STANDARD 11 C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
target_include_directories(tempra_model_NAME_objects PRIVATE include runtime generated/cuda)
target_compile_definitions(tempra_model_NAME_objects PRIVATE _GNU_SOURCE)

add_library(tempra_model_NAME SHARED $<TARGET_OBJECTS:tempra_model_NAME_objects> ${cpu_kernels})
add_library(tempra_model_NAME_static STATIC
            $<TARGET_OBJECTS:tempra_model_NAME_objects> ${cpu_kernels})
foreach(library tempra_model_NAME tempra_model_NAME_static)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME tempra_model_NAME LINKER_LANGUAGE C)
  target_include_directories(${library} INTERFACE include)
  target_link_libraries(${library} PRIVATE m Threads::Threads ${CMAKE_DL_LIBS})
endforeach()
# The pool's threads run the library's code until the process ends, so it is never unloaded.
target_link_options(tempra_model_NAME PRIVATE
                    -Wl,-z,nodelete "-Wl,--version-script=${PROJECT_SOURCE_DIR}/exports.map")

file(RELATIVE_PATH prefix_from_pkgconfig "/${CMAKE_INSTALL_LIBDIR}/pkgconfig" /)
configure_file(tempra_model_NAME.pc.in tempra_model_NAME.pc @ONLY)
install(TARGETS tempra_model_NAME tempra_model_NAME_static)
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES weights.bin DESTINATION ${CMAKE_INSTALL_DATADIR}/tempra_model_NAME)
install(FILES "${PROJECT_BINARY_DIR}/tempra_model_NAME.pc"
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(is_top_level)
  foreach(program example check)
    add_executable(${program} ${program}.c)
    target_link_libraries(${program} PRIVATE tempra_model_NAME m)
  endforeach()
  find_files(plugins plugins/*)
  enable_testing()
  add_test(NAME samples COMMAND check weights.bin samples.bin ${plugins}
           WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(samples PROPERTIES SKIP_RETURN_CODE 77)
endif()
