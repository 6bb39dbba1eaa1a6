# Finds Python, and pybind11 among that Python's packages.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -X utf8 -c "import pybind11; print(pybind11.get_cmake_dir())"
  OUTPUT_VARIABLE pybind11_hint
  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET
  ENCODING UTF8)
find_package(pybind11 CONFIG REQUIRED HINTS "${pybind11_hint}")
