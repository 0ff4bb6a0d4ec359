// RUN: mlgraph opt %s -p mlg-place,mlg-bucket-collectives,mlg-fuse,mlg-bufferize | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  // A temporary is summed in place, and an argument is not. Each is awaited only where it is needed.
  // CHECK:      mlg_buffer.procedure{{.*}} do ([[X:%\w+]]: buffer<f32[3] on cpu>
  // CHECK:        mlg_buffer.launch([[X]], [[STACK:%\w+]]) {kernel = "all_gather_{{\d+}}"}
  // CHECK-NOT:    "wait
  // CHECK:        mlg_buffer.launch([[SUM:%\w+]]) {kernel = "all_sum_{{\d+}}"}
  // CHECK-NOT:    "wait
  // CHECK:        {kernel = "reduce_{{\d+}}"}
  // CHECK-DAG:    mlg_buffer.launch([[SUM]]) {kernel = "wait_{{\d+}}"}
  // CHECK-DAG:    mlg_buffer.launch([[X]], [[STACK]]) {kernel = "wait_{{\d+}}"}
  mlg_tensor.func {symbol = "main"} do (%x: f32[3], %v: f32[4], %m: f32[50, 50]) {
    %e = mlg_tensor.map(%v) {fn = "exp"} : f32[4]
    %total = mlg_tensor.reduce(%m) {kind = "sum", axes = [1]} : f32[50]
    %sum = mlg_tensor.collective(%e) {kind = "all_sum", ranks = 2} : f32[4]
    %stack = mlg_tensor.collective(%x) {kind = "all_gather", ranks = 2} : f32[2, 3]
    mlg_tensor.yield(%sum, %stack, %total)
  }
}
