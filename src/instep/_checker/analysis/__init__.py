"""Turns the ranks' journals into a verdict. Everything here is a pure function."""
