# Writes OUTPUT, which defines nvmatrix::embedded_headers() from the files in HEADERS.
# They become byte arrays because MSVC limits the length of a string literal.
set(arrays "")
set(entries "")
foreach(header IN LISTS HEADERS)
  string(MAKE_C_IDENTIFIER "${header}" name)
  file(READ "${header}" hex HEX)
  string(REGEX REPLACE "(................................)" "\\1\n" hex "${hex}")
  string(REGEX REPLACE "([0-9a-f][0-9a-f])" "'\\\\x\\1'," bytes "${hex}")
  string(APPEND arrays "const char ${name}[] = {\n${bytes}0};\n")
  string(APPEND entries "{\"${header}\", ${name}},\n")
endforeach()
file(
  WRITE "${OUTPUT}"
  "#include \"nvmatrix/embedded_headers.h\"\n"
  "namespace nvmatrix {\nnamespace {\n${arrays}const EmbeddedHeader kHeaders[] = {\n${entries}};\n}\n"
  "std::span<const EmbeddedHeader> embedded_headers() { return kHeaders; }\n}\n")
