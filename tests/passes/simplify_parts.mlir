// RUN: mlgraph opt %s -p mlg-anchor-variables,mlg-simplify | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"tensor">} {
  // Ahead of a gradient, a loop that reads one row of sin(x) takes the sine of that row alone.
  // CHECK:      mlg_tensor.for({{.*}}, [[X:%\w+]]: f32[100, 8]) {
  // CHECK-NEXT: [[ROW:%\w+]] = mlg_tensor.slice([[X]],
  // CHECK-NEXT: mlg_tensor.map([[ROW]]) {fn = "sin"} : f32[1, 8]
  // CHECK-NEXT: mlg_tensor.update
  mlg_tensor.func {symbol = "main"} do (%start: f32[100, 8]) {
    %n = mlg_tensor.constant {elements = i64 "100"} : i64[]
    %end = mlg_tensor.for(%n, %start) : f32[100, 8] do (%t: i64[], %x: f32[100, 8]) {
      %y = mlg_tensor.map(%x) {fn = "sin"} : f32[100, 8]
      %row = mlg_tensor.slice(%y, %t) {starts = [0, 0], steps = [1, 1], axes = [0]} : f32[1, 8]
      %next = mlg_tensor.update(%x, %row) {starts = [0, 0], steps = [1, 1], axes = []} : f32[100, 8]
      mlg_tensor.yield(%next)
    }
    %total = mlg_tensor.reduce(%end) {kind = "sum", axes = [0, 1]} : f32[]
    %g = mlg_tensor.grad(%total, %start) : f32[100, 8]
    mlg_tensor.yield(%g)
  }
}
