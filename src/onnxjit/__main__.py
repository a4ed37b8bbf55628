from onnxjit.cli import main

main()
