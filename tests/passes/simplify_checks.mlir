// RUN: mlgraph opt %s -p mlg-simplify | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"tensor">} {
  // CHECK-NOT:  "triangle"
  // CHECK:      message = "invariant"
  // CHECK:      mlg_tensor.for
  // CHECK-NEXT: message = "varies"
  // CHECK-NEXT: message = "behind another"
  // CHECK-NOT:  "triangle"
  mlg_tensor.func {symbol = "main"} do (%k: i64[], %m: i64[]) {
    %n = mlg_tensor.constant {elements = i64 "10"} : i64[]
    %total = mlg_tensor.for(%n, %k) : i64[] do (%i: i64[], %s: i64[]) {
      %a = mlg_tensor.check_index(%k) {low = 0, size = 10, message = "invariant"} : i64[]
      %b = mlg_tensor.check_index(%s) {low = 0, size = 10, message = "varies"} : i64[]
      %c = mlg_tensor.check_index(%m) {low = 0, size = 10, message = "behind another"} : i64[]
      %rest = mlg_tensor.map(%n, %i) {fn = "subtract"} : i64[]
      %inner = mlg_tensor.for(%rest, %b) : i64[] do (%j: i64[], %r: i64[]) {
        %at = mlg_tensor.map(%i, %j) {fn = "add"} : i64[]
        %d = mlg_tensor.check_index(%at) {low = 0, size = 10, message = "triangle"} : i64[]
        mlg_tensor.yield(%d)
      }
      mlg_tensor.yield(%inner)
    }
    mlg_tensor.yield(%total)
  }
}
