/* serve LIBRARY MODEL LENGTH... prints the model's output y for sequences of those lengths, whose
 * ids count from 0 to 6 over and over. */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static OrtValue* int64_vector(int64_t size, int64_t** data) {
  OrtAllocator* allocator;
  OrtValue* value;
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->CreateTensorAsOrtValue(allocator, &size, 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &value));
  check(ort->GetTensorMutableData(value, (void**)data));
  return value;
}

int main(int argc, char** argv) {
  OrtEnv* env;
  OrtSessionOptions* options;
  OrtSession* session;
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "serve", &env));
  check(ort->CreateSessionOptions(&options));
  check(ort->RegisterCustomOpsLibrary_V2(options, argv[1]));
  check(ort->CreateSession(env, argv[2], options, &session));

  int64_t *ids, *lengths, steps = 0;
  OrtValue *inputs[2], *y = NULL;
  inputs[1] = int64_vector(argc - 3, &lengths);
  for (int i = 3; i < argc; ++i) steps += lengths[i - 3] = atoi(argv[i]);
  inputs[0] = int64_vector(steps, &ids);
  for (int64_t i = 0; i < steps; ++i) ids[i] = i % 7;

  const char *input_names[] = {"x", "x_lengths"}, *output_name = "y";
  check(ort->Run(session, NULL, input_names, (const OrtValue* const*)inputs, 2, &output_name, 1, &y));

  OrtTensorTypeAndShapeInfo* shape;
  size_t count;
  float* scores;
  check(ort->GetTensorTypeAndShape(y, &shape));
  check(ort->GetTensorShapeElementCount(shape, &count));
  check(ort->GetTensorMutableData(y, (void**)&scores));
  for (size_t i = 0; i < count; ++i) printf("%.9g ", scores[i]);

  ort->ReleaseTensorTypeAndShapeInfo(shape);
  ort->ReleaseValue(y);
  ort->ReleaseValue(inputs[0]);
  ort->ReleaseValue(inputs[1]);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
