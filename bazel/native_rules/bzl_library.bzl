"""Skylib's bzl_library only serves documentation, which nothing here builds."""

def bzl_library(name, **_attributes):
    native.filegroup(name = name)
