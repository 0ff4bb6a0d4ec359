// RUN: mlgraph opt %s -p mlg-place,mlg-fuse,mlg-bufferize | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // CHECK:      mlg_buffer.repeat
  // The odd elements are made from the even ones, in place.
  // CHECK-NEXT: mlg_buffer.launch([[V:%\w+]]) {
  // The old value is read before it is overwritten, though the program reads it afterwards.
  // CHECK-NEXT: [[STAGE:%\w+]] = mlg_buffer.temporary : buffer<f32[10] on cpu>
  // CHECK-NEXT: mlg_buffer.launch([[V]], {{.*}}[[STAGE]]
  // A part that overlaps what it is made from goes through a temporary of its own size.
  // CHECK-NOT:  mlg_buffer.copy
  // CHECK:      mlg_buffer.launch([[STAGE]], [[V]])
  // CHECK-NEXT: }
  mlg_tensor.func {symbol = "main"} do (%start: f32[100], %first: f32[10], %count: i64[]) {
    %end, %last = mlg_tensor.for(%count, %start, %first) : f32[100], f32[10] do (%t: i64[], %v: f32[100], %kept: f32[10]) {
      %even = mlg_tensor.slice(%v) {starts = [0], steps = [2], axes = []} : f32[50]
      %swept = mlg_tensor.update(%v, %even) {starts = [1], steps = [2], axes = []} : f32[100]
      %ahead = mlg_tensor.slice(%swept) {starts = [1], steps = [1], axes = []} : f32[10]
      %shifted = mlg_tensor.update(%swept, %ahead) {starts = [0], steps = [1], axes = []} : f32[100]
      %old = mlg_tensor.slice(%swept) {starts = [5], steps = [1], axes = []} : f32[10]
      mlg_tensor.yield(%shifted, %old)
    }
    mlg_tensor.yield(%end, %last)
  }
}
