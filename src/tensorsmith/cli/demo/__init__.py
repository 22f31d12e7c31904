"""What `tensorsmith demo` compiles and runs."""
