# Finds Python, and pybind11 among that Python's packages.
if(CMAKE_CROSSCOMPILING AND WIN32)
  # The interpreter is this machine's, and must have the version of the Windows one.
  set(CUDACONVNET_WINDOWS_PYTHON "" CACHE PATH "The folder of the Windows Python to build for")
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  set(version "${Python_VERSION_MAJOR}${Python_VERSION_MINOR}")
  set(Python_INCLUDE_DIR "${CUDACONVNET_WINDOWS_PYTHON}/include")
  set(Python_LIBRARY "${CUDACONVNET_WINDOWS_PYTHON}/libs/python${version}.lib")
  set(PYBIND11_USE_CROSSCOMPILING ON)
  set(PYTHON_MODULE_EXTENSION ".cp${version}-win_amd64.pyd")
  set(PYTHON_MODULE_DEBUG_POSTFIX "")
  set(PYTHON_IS_DEBUG OFF)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -X utf8 -c "import pybind11; print(pybind11.get_cmake_dir())"
  OUTPUT_VARIABLE pybind11_hint
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET
  ENCODING UTF8)
find_package(pybind11 CONFIG REQUIRED HINTS "${pybind11_hint}")
