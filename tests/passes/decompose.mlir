// RUN: mlgraph opt %s -p mlg-place,mlg-decompose | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // A long sum becomes two, and a matrix-vector product a multiply and a sum.
  // CHECK:     mlg_tensor.reshape(%{{\w+}}) : f32[1, 128, 8192, 1] on cpu
  // CHECK:     {kind = "sum", axes = [2]} : f32[1, 128, 1] on cpu
  // CHECK:     {kind = "sum", axes = [1]} : f32[1, 1] on cpu
  // CHECK-NOT: contract
  // CHECK:     {fn = "multiply"}
  mlg_tensor.func {symbol = "main"} do (%x: f32[1048576], %m: f32[8, 9], %v: f32[9, 1]) {
    %sum = mlg_tensor.reduce(%x) {kind = "sum", axes = [0]} : f32[]
    %product = mlg_tensor.contract(%m, %v) : f32[8, 1]
    mlg_tensor.yield(%sum, %product)
  }
}
