// RUN: mlgraph opt %s -p mlg-simplify | filecheck %s

builtin.module {
  // exp leaves the loop, %same is no longer carried, and only the check that can fail is left.
  // CHECK:      mlg_tensor.map(%x) {fn = "exp"}
  // CHECK-NEXT: mlg_tensor.for(%n, %x) : f32[8]
  // CHECK-NEXT:   mlg_tensor.check_index(%i) {low = 0, size = 7
  // CHECK-NOT:    check_index
  mlg_tensor.func {symbol = "main"} do (%x: f32[8]) {
    %n = mlg_tensor.constant {elements = i64 "8"} : i64[]
    %total, %unchanged = mlg_tensor.for(%n, %x, %x) : f32[8], f32[8] do (%i: i64[], %sum: f32[8], %same: f32[8]) {
      %unsafe = mlg_tensor.check_index(%i) {low = 0, size = 7, message = "{}"} : i64[]
      %safe = mlg_tensor.check_index(%i) {low = 0, size = 8, message = "{}"} : i64[]
      %e = mlg_tensor.map(%same) {fn = "exp"} : f32[8]
      %next = mlg_tensor.map(%sum, %e) {fn = "add"} : f32[8]
      mlg_tensor.yield(%next, %same)
    }
    mlg_tensor.yield(%total)
  }
}
