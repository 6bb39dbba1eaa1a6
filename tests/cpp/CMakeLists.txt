find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(engine_tests ${test_sources})
target_link_libraries(engine_tests PRIVATE cudaconv GTest::gtest_main)
add_test(NAME engine_tests COMMAND engine_tests)
# The engine's own threads call the BLAS.
set_tests_properties(engine_tests PROPERTIES ENVIRONMENT "OPENBLAS_NUM_THREADS=1")
