// RUN: mlgraph opt %s -p mlg-place,mlg-fuse,mlg-bufferize,mlg-lower-to-cpu | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // The flat domain is cut where the broadcast needs it, so no division is left.
  // CHECK:      schedule = "map"
  // CHECK-NEXT:   mlg_kernel.for do ([[I:%\w+]]: index<5>)
  // CHECK-NEXT:     mlg_kernel.for {mode = "vector"} do ([[J:%\w+]]: index<100>)
  // CHECK-NEXT:       mlg_kernel.load(%{{\w+}})[100 * [[I]] + [[J]]]
  // CHECK-NEXT:       mlg_kernel.load(%{{\w+}}){{\[}}[[J]]]
  mlg_tensor.func {symbol = "main"} do (%x: f32[5, 100], %bias: f32[1, 100]) {
    %rows = mlg_tensor.broadcast(%bias) : f32[5, 100]
    %y = mlg_tensor.map(%x, %rows) {fn = "add"} : f32[5, 100]
    mlg_tensor.yield(%y)
  }
}
