// RUN: mlgraph opt %s -p mlg-place,mlg-fuse,mlg-bufferize,mlg-lower-to-cpu | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // The C compiler must not see that two loads with a long stride are neighbours.
  // CHECK:      [[THREE:%\w+]] = mlg_kernel.literal {number = {{.*}}3
  // CHECK-NEXT: [[HIDDEN:%\w+]] = mlg_kernel.routine([[THREE]]) {symbol = "mlg_opaque"}
  // CHECK-NEXT: [[GAP:%\w+]] = mlg_kernel.convert([[HIDDEN]]) : index<4>
  // CHECK-NEXT: mlg_kernel.for {mode = "vector"} do ([[I:%\w+]]: index<100>)
  // CHECK-NEXT:   mlg_kernel.load(%{{\w+}})[2048 * [[I]] + 5]
  // CHECK-NEXT:   mlg_kernel.load(%{{\w+}})[2048 * [[I]] + [[GAP]] + 5]
  mlg_tensor.func {symbol = "main"} do (%x: f32[100, 2048]) {
    %a = mlg_tensor.slice(%x) {starts = [0, 5], steps = [1, 1], axes = []} : f32[100, 1]
    %b = mlg_tensor.slice(%x) {starts = [0, 8], steps = [1, 1], axes = []} : f32[100, 1]
    %y = mlg_tensor.map(%a, %b) {fn = "add"} : f32[100, 1]
    mlg_tensor.yield(%y)
  }
}
