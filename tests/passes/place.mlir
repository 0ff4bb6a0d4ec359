// RUN: mlgraph opt %s -p mlg-place | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">, mlg.target = #mlg_tensor.text<"gpu">} {
  // The argument arrives where it is used. The row moves once, outside the loop and before it is broadcast.
  // CHECK:      do ([[X:%\w+]]: f32[1, 4] on cpu, %{{\w+}}: f32[100, 4] on gpu)
  // CHECK:        [[ROW:%\w+]] = mlg_tensor.map([[X]]) {fn = "exp"} : f32[1, 4] on cpu
  // CHECK-NEXT:   mlg_tensor.transfer([[ROW]]) {why = "pinned by 'on cpu'"} : f32[1, 4] on gpu
  // CHECK:        mlg_tensor.for
  // CHECK-NOT:    transfer
  mlg_tensor.func {symbol = "main"} do (%x: f32[1, 4], %start: f32[100, 4]) {
    %row = mlg_tensor.map(%x) {fn = "exp"} attributes {mlg.pin = #mlg_tensor.text<"cpu">} : f32[1, 4]
    %n = mlg_tensor.constant {elements = i64 "10"} : i64[]
    %y = mlg_tensor.for(%n, %start) : f32[100, 4] do (%i: i64[], %h: f32[100, 4]) {
      %rows = mlg_tensor.broadcast(%row) : f32[100, 4]
      %next = mlg_tensor.map(%h, %rows) {fn = "add"} : f32[100, 4]
      mlg_tensor.yield(%next)
    }
    mlg_tensor.yield(%y)
  }
}
