// RUN: mlgraph opt %s -p mlg-place,mlg-fuse,mlg-bufferize,mlg-share-kernels --disable fuse-siblings | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // One kernel serves both, and loads the factor that it was given.
  // CHECK:     mlg_kernel.kernel {symbol = "map_0"
  // CHECK-NOT: mlg_kernel.literal
  // CHECK-NOT: mlg_kernel.kernel
  // CHECK:     mlg_buffer.data {elements = f32 "2.0"}
  // CHECK-NEXT: {kernel = "map_0"}
  // CHECK:     mlg_buffer.data {elements = f32 "3.0"}
  // CHECK-NEXT: {kernel = "map_0"}
  mlg_tensor.func {symbol = "main"} do (%x: f32[8], %y: f32[8]) {
    %two = mlg_tensor.constant {elements = f32 "2.0"} : f32[8]
    %three = mlg_tensor.constant {elements = f32 "3.0"} : f32[8]
    %a = mlg_tensor.map(%x, %two) {fn = "multiply"} : f32[8]
    %b = mlg_tensor.map(%y, %three) {fn = "multiply"} : f32[8]
    mlg_tensor.yield(%a, %b)
  }
}
