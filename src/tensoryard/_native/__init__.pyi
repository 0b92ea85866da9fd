"""The C++ kernels. Addresses are trusted: the caller checks them and keeps their memory alive."""
