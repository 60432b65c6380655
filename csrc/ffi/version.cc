// Python refuses a library that was built from another release, or another table of kernels.
extern "C" __attribute__((visibility("default"))) const char* jaxgemm_version() {
  return JAXGEMM_VERSION;
}
