// RUN: mlgraph opt %s -p mlg-place,mlg-fuse,mlg-bufferize | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"optimized">} {
  mlg_tensor.state {symbol = "a", type = f32[3, 3], fill = f32 "0.0"}
  mlg_tensor.state {symbol = "b", type = f32[4, 4], fill = f32 "0.0"}
  // a is read where it is written, so it changes in place. b is transposed onto itself, so it cannot.
  // CHECK:      mlg_buffer.procedure{{.*}} do ([[A:%\w+]]: buffer<f32[3, 3] on cpu>, [[B:%\w+]]: buffer<f32[4, 4] on cpu>)
  // CHECK-NEXT:   mlg_buffer.commit {log = [0, 0]}
  // CHECK-NEXT:   mlg_buffer.launch([[A]])
  // CHECK-NEXT:   [[NEW:%\w+]] = mlg_buffer.temporary
  // CHECK-NEXT:   mlg_buffer.launch([[B]], [[NEW]])
  // CHECK-NEXT:   mlg_buffer.copy([[NEW]], [[B]])
  mlg_tensor.func {symbol = "main", reads = ["a", "b"], writes = ["a", "b"]} do (%a: f32[3, 3], %b: f32[4, 4]) {
    %new_a = mlg_tensor.map(%a) {fn = "exp"} : f32[3, 3]
    %new_b = mlg_tensor.transpose(%b) {order = [1, 0]} : f32[4, 4]
    mlg_tensor.yield(%new_a, %new_b)
  }
}
