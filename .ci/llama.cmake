# Read as llama.cpp is configured. Its Python package would spend half its build on a library that it never loads.
set(LLAMA_BUILD_COMMON OFF)
