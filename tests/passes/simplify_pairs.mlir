// RUN: mlgraph opt %s -p mlg-simplify | filecheck %s

builtin.module attributes {mlg.complex = #mlg_tensor.texts<[]>} {
  // The gradients of two parts are joined, and a part of the sum is taken straight from its half.
  // CHECK:      [[RE:%\w+]] = mlg_tensor.map(%a, {{.*}}) {fn = "add"} : f32[3, 1]
  // CHECK-NEXT: [[IM:%\w+]] = mlg_tensor.map({{.*}}, %b) {fn = "add"} : f32[3, 1]
  // CHECK-NEXT: [[SUM:%\w+]] = mlg_tensor.concatenate([[RE]], [[IM]])
  // CHECK-NEXT: mlg_tensor.yield([[SUM]], [[IM]])
  mlg_tensor.func {symbol = "main"} do (%a: f32[3, 1], %b: f32[3, 1]) {
    %re = mlg_tensor.pad(%a) {starts = [0, 0], steps = [1, 1], fill = f32 "0"} : f32[3, 2]
    %im = mlg_tensor.pad(%b) {starts = [0, 1], steps = [1, 1], fill = f32 "0"} : f32[3, 2]
    %sum = mlg_tensor.map(%re, %im) {fn = "add"} : f32[3, 2]
    %part = mlg_tensor.slice(%sum) {starts = [0, 1], steps = [1, 1], axes = []} : f32[3, 1]
    mlg_tensor.yield(%sum, %part)
  }
}
