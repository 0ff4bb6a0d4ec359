// RUN: mlgraph opt %s -p mlg-place,mlg-fuse,mlg-bufferize,mlg-sink-loops | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // Each of the 64 rows loads its pair, carries it through the loop and stores it. The swap costs nothing.
  // CHECK:      mlg_kernel.kernel {symbol = "loop_{{[0-9]+}}"
  // CHECK-SAME: holds = "loop"} do (%[[Y:.*]]: buffer<f32[128] on cpu>, %[[ROW:.*]]: index<64>)
  // CHECK-NEXT: %[[U:.*]] = mlg_kernel.load(%[[Y]])[2 * %[[ROW]]]
  // CHECK-NEXT: %[[V:.*]] = mlg_kernel.load(%[[Y]])[2 * %[[ROW]] + 1]
  // CHECK:      mlg_kernel.for(%[[U]], %[[V]]) : f32, f32 do (%{{.*}}: index<10>, %[[A:.*]]: f32, %[[B:.*]]: f32)
  // CHECK-NEXT: %[[FIRST:.*]] = mlg_kernel.apply(%[[A]], %[[B]]) {fn = "subtract"}
  // CHECK-NEXT: %[[SECOND:.*]] = mlg_kernel.apply(%[[B]], %[[A]]) {fn = "subtract"}
  // CHECK-NEXT: mlg_kernel.yield(%[[FIRST]], %[[SECOND]])
  // CHECK-NEXT: }
  // CHECK-NEXT: mlg_kernel.store
  // CHECK-NEXT: mlg_kernel.store

  // A `while` runs in chunks, for as long as its kernel says that there is more to do.
  // CHECK:      holds = "chunk"}
  // CHECK:      mlg_kernel.while
  // CHECK:      mlg_buffer.procedure
  // CHECK-NOT:  mlg_buffer.repeat
  // CHECK:      mlg_buffer.while(%[[MORE:.*]]) do () {
  // CHECK-NEXT: mlg_buffer.launch({{.*}}%[[MORE]]{{.*}}) {kernel = "loop_
  // CHECK-NEXT: }
  mlg_tensor.func {symbol = "main"} do (%start: f32[64, 2], %go: bool[], %x: f32[]) {
    %ten = mlg_tensor.constant {elements = i64 "10"} : i64[]
    %end = mlg_tensor.for(%ten, %start) : f32[64, 2] do (%t: i64[], %y: f32[64, 2]) {
      %swapped = mlg_tensor.slice(%y) {starts = [0, 1], steps = [1, -1], axes = []} : f32[64, 2]
      %next = mlg_tensor.map(%y, %swapped) {fn = "subtract"} : f32[64, 2]
      mlg_tensor.yield(%next)
    }
    %done, %root = mlg_tensor.while(%go, %x) : bool[], f32[] do (%more: bool[], %old: f32[]) {
      %new = mlg_tensor.map(%old) {fn = "sqrt"} : f32[]
      %moved = mlg_tensor.map(%new, %old) {fn = "not_equal"} : bool[]
      mlg_tensor.yield(%moved, %new)
    }
    mlg_tensor.yield(%end, %root)
  }
}
